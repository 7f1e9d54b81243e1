"""A small model of stacked layers for `layerwise`, and the usual step that it must equal."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_lamb as ol
from helpers import F32, random_tree

DEPTH, WIDTH, WORDS = 3, 8, 16


def model(dtype=F32, tied=True):
    shared = {"embed": (WORDS, WIDTH), "scale": (WIDTH,)} | (
        {} if tied else {"head": (WORDS, WIDTH)}
    )
    layers = {"kernel": (DEPTH, WIDTH, WIDTH), "bias": (DEPTH, WIDTH)}
    return random_tree(0, dtype, shared, 0.5), random_tree(1, dtype, layers, 0.5)


def batches(steps, rows=8):
    """Rows differ in weight, so that the mean over parts depends on where they are cut."""
    rng = np.random.default_rng(2)
    return [
        {"tokens": rng.integers(WORDS, size=(rows, 5)), "weight": rng.random(rows, np.float32)}
        for _ in range(steps)
    ]


def first(shared, batch):
    return jax.nn.one_hot(batch["tokens"][:, :-1], WORDS) @ shared["embed"].astype(F32)


def layer(weights, x, batch):
    return x + jnp.tanh(x @ weights["kernel"].astype(F32) + weights["bias"])


def last(shared, x, batch):
    logits = (x * shared["scale"]) @ shared.get("head", shared["embed"]).astype(F32).T
    losses = optax.softmax_cross_entropy(logits, jax.nn.one_hot(batch["tokens"][:, 1:], WORDS))
    return (losses.mean(1) * batch["weight"]).sum() / batch["weight"].sum()


def trainer(tx, **options):
    return ol.layerwise(tx, first, layer, last, **options)


def train(trainer, params, batches, state=None):
    """Returns the parameters, the state and the last report."""
    step, report = jax.jit(trainer.step), None
    state = trainer.init(params) if state is None else state
    for batch in batches:
        params, state, report = step(params, state, batch)
    return params, state, report


def train_as_usual(tx, params, batches, micro_batches=1, max_norm=None):
    """The same, with Python's loops and a whole gradient tree. The report is a pair."""

    def loss(params, batch):
        x = first(params[0], batch)
        for i in range(DEPTH):
            x = layer({name: stack[i] for name, stack in params[1].items()}, x, batch)
        return last(params[0], x, batch)

    @jax.jit
    def step(params, state, batch):
        parts = {k: x.reshape(micro_batches, -1, *x.shape[1:]) for k, x in batch.items()}
        found = jax.vmap(jax.value_and_grad(loss), (None, 0))(params, parts)
        value, grads = jax.tree.map(lambda x: x.astype(F32).mean(0), found)
        norm = optax.tree.norm(grads)
        if max_norm:
            grads = optax.tree.scale(jnp.minimum(1, max_norm / norm), grads)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, (value, norm)

    state = tx.init(params)
    for batch in batches:
        params, state, report = step(params, state, batch)
    return params, state, report
