"""A small model for `layerwise`, and the standard training step that it must equal."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_lamb as ol
from helpers import F32, assert_close, random_tree, relative_distance

DEPTH, WIDTH, WORDS = 3, 8, 16
Usual = collections.namedtuple("Usual", ["loss", "aux", "grad_norm"])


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


def layer(weights, x):
    return x + jnp.tanh(x @ weights["kernel"].astype(F32) + weights["bias"])


def last(shared, x, batch):
    logits = (x * shared["scale"]) @ shared.get("head", shared["embed"]).astype(F32).T
    losses = optax.softmax_cross_entropy(logits, jax.nn.one_hot(batch["tokens"][:, 1:], WORDS))
    return (losses.mean(1) * batch["weight"]).sum() / batch["weight"].sum()


def through(layer, layers, x):
    """`layers` is a list of layers, or a tree of stacks."""
    if isinstance(layers, list):
        return functools.reduce(lambda x, weights: layer(weights, x), layers, x)
    return jax.lax.scan(lambda x, weights: (layer(weights, x), None), x, layers)[0]


def loss_fn(params, batch, layer=layer):
    return last(params[0], through(layer, params[1], first(params[0], batch)), batch)


def as_list(params):
    shared, layers = params
    return shared, [jax.tree.map(lambda x, i=i: x[i], layers) for i in range(DEPTH)]


def trainer(tx, **options):
    return ol.layerwise(tx, loss_fn, **options)


def train(trainer, params, batches, state=None, args=()):
    """Returns the parameters, the state and the last report."""
    step, report = jax.jit(trainer.step), None
    state = trainer.init(params, batches[0], *args) if state is None else state
    for batch in batches:
        params, state, report = step(params, state, batch, *args)
    return params, state, report


def train_as_usual(
    tx,
    params,
    batches,
    micro_batches=None,
    max_norm=None,
    *,
    loss_fn=loss_fn,
    args=(),
    has_aux=False,
    weight_fn=None,
):
    """The same by the standard training step, with a whole tree of gradients."""

    def of_micro_batch(params, batch, index):
        def own(x):
            return jax.random.fold_in(x, index) if is_key(x) and not x.ndim else x

        if micro_batches:
            batch = jax.tree.map(lambda x: x if not x.ndim else cut(x)[index], batch)
            params, batch, own_args = jax.tree.map(own, (params, batch, args))
        gradient = jax.value_and_grad(loss_fn, has_aux=has_aux, allow_int=True)
        result, grads = gradient(params, batch, *(own_args if micro_batches else args))
        loss, aux = result if has_aux else (result, None)
        grads = jax.tree.map(widened, grads, params)
        return (loss, grads), aux, weight_fn(batch) if weight_fn else 1.0

    def cut(x):
        return x.reshape(micro_batches, -1, *x.shape[1:])

    def widened(grad, param):
        return grad.astype(F32) if grad.dtype != jax.dtypes.float0 else jnp.zeros_like(param, F32)

    @jax.jit
    def step(params, state, batch):
        indices = jnp.arange(micro_batches or 1)
        terms, aux, weights = jax.lax.map(lambda i: of_micro_batch(params, batch, i), indices)
        loss, grads = jax.tree.map(lambda x: jnp.tensordot(weights, x, 1) / weights.sum(), terms)
        norm = optax.tree.norm(grads)
        if max_norm:
            grads = optax.tree.scale(jnp.minimum(1, max_norm / norm), grads)
        updates, state = tx.update(grads, state, params)
        aux = aux if micro_batches else jax.tree.map(lambda x: x[0], aux)
        return optax.apply_updates(params, updates), state, Usual(loss, aux, norm)

    state = tx.init(params)
    for batch in batches:
        params, state, report = step(params, state, batch)
    return params, state, report


def assert_takes_the_usual_steps(tx, loss_fn, params, batches, args=(), **options):
    """Returns what `layerwise` gives."""
    found = train(ol.layerwise(tx, loss_fn, **options), params, batches, args=args)
    wanted = train_as_usual(tx, params, batches, loss_fn=loss_fn, args=args, **options)
    assert relative_distance(found[0], wanted[0], params) < 1e-4
    assert_close(Usual(*found[2][:3]), wanted[2], 1e-4)
    assert not found[2].skipped and not found[2].partial
    return found


def is_key(x):
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def as_data(tree):
    return jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x) else x, tree)
