"""`layerwise` on models that are written in the usual style of each framework."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optax_lamb as ol
from layered_model import assert_takes_the_usual_steps

TX, DEPTH = ol.momentum_sgd(0.1, weight_decay=0.1), 5
DATA = np.random.default_rng(0).normal(size=(2, 8, 4)).astype(np.float32)
BATCHES = [{"x": x, "key": jax.random.key(i)} for i, x in enumerate(DATA)]


def check(loss, params, *args, stages, **options):
    table = ol.layerwise(TX, loss, **options).describe(params, BATCHES[0], *args)
    assert len(table.splitlines()) == 1 + stages, table
    return assert_takes_the_usual_steps(TX, loss, params, BATCHES, args, **options)


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        y = nn.Dense(4)(nn.gelu(nn.Dense(8)(nn.BatchNorm(use_running_average=False)(x))))
        return x + nn.Dropout(0.2, deterministic=False)(y), None


class LinenModel(nn.Module):
    axis: int | None

    @nn.compact
    def __call__(self, x):
        x = nn.Dense(4, name="embed")(x)
        if self.axis is None:
            for _ in range(DEPTH):
                x, _ = nn.remat(LinenBlock)()(x)
        else:
            axes = {"params": self.axis, "batch_stats": 0}
            split = {"params": True, "dropout": True}
            x, _ = nn.scan(nn.remat(LinenBlock), axes, split_rngs=split, length=DEPTH)()(x, None)
        return nn.Dense(1, name="head")(x)


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_linen_with_dropout_and_batch_statistics(axis):
    model = LinenModel(axis)
    variables = jax.jit(model.init)(jax.random.key(0), DATA[0])

    def loss(params, batch, statistics):
        variables, rngs = {"params": params, "batch_stats": statistics}, {"dropout": batch["key"]}
        y, changed = model.apply(variables, batch["x"], rngs=rngs, mutable="batch_stats")
        return jnp.square(y).mean(), changed

    stages = {None: DEPTH + 2}.get(axis, 3)
    check(
        loss,
        *map(variables.get, ("params", "batch_stats")),
        stages=stages,
        has_aux=True,
        micro_batches=2,
    )


class NnxBlock(nnx.Module):
    def __init__(self, rngs):
        self.linear, self.norm = nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)

    def __call__(self, x):
        return x + self.dropout(jnp.tanh(self.linear(self.norm(x))))


class NnxModel(nnx.Module):
    def __init__(self, is_scanned):
        keys, self.head = (
            jax.random.split(jax.random.key(0), DEPTH),
            nnx.Linear(4, 1, rngs=nnx.Rngs(1)),
        )
        if is_scanned:
            self.blocks = nnx.vmap(lambda key: NnxBlock(nnx.Rngs(key)))(keys)
        else:
            self.blocks = nnx.List([NnxBlock(nnx.Rngs(key)) for key in keys])

    def __call__(self, x):
        if isinstance(self.blocks, NnxBlock):
            return self.head(
                nnx.scan(lambda x, block: block(x), out_axes=nnx.Carry)(x, self.blocks)
            )
        for block in self.blocks:
            x = block(x)
        return self.head(x)


@pytest.mark.parametrize("is_scanned", [False, True])
def test_nnx_whose_other_variables_come_back_as_aux(is_scanned):
    graph, params, rest = nnx.split(NnxModel(is_scanned), nnx.Param, ...)

    def loss(params, batch, rest):
        model = nnx.merge(graph, params, rest, copy=True)
        return jnp.square(model(batch["x"])).mean(), nnx.state(model, nnx.BatchStat)

    stages = 2 if is_scanned else DEPTH + 1
    _, _, report = check(loss, params, rest, stages=stages, has_aux=True, max_norm=0.1)
    assert all((x != 0).all() and (x != 1).all() for x in jax.tree.leaves(report.aux))


@pytest.mark.parametrize("is_scanned", [False, True])
def test_equinox(is_scanned):
    def make(key):
        return eqx.nn.MLP(4, 4, 8, 1, activation=jnp.tanh, key=key)

    keys = jax.random.split(jax.random.key(0), DEPTH)
    model = eqx.filter_vmap(make)(keys) if is_scanned else [make(key) for key in keys]
    params, static = eqx.partition(model, eqx.is_array)

    def of_example(params, x, key):
        def layer(x, weights, static=static if is_scanned else static[0]):
            return x + eqx.nn.Dropout(0.2)(eqx.combine(weights, static)(x), key=key), None

        if is_scanned:
            return jax.lax.scan(layer, x, params)[0]
        for weights in params:
            x, _ = layer(x, weights)
        return x

    @eqx.filter_jit
    def loss(params, batch):
        keys = jax.random.split(batch["key"], len(batch["x"]))
        return jnp.square(jax.vmap(of_example, (None, 0, 0))(params, batch["x"], keys)).mean()

    check(loss, params, stages=2 if is_scanned else DEPTH, micro_batches=2)


def test_adapters_on_a_frozen_model_among_the_further_arguments():
    rng = np.random.default_rng(0)
    base, a, b = (rng.normal(0, 0.3, (DEPTH, *x)).astype("f") for x in [(4, 4), (4, 1), (1, 4)])

    def loss(params, batch, base, class_weights):
        def layer(x, weights):
            return jnp.tanh(x @ weights[0] + x @ weights[1] @ weights[2]), None

        x, _ = jax.lax.scan(layer, batch["x"], (base, *params))
        return jnp.square(x).mean() * class_weights.sum()

    check(loss, (a, b), base, np.arange(8.0), stages=2, micro_batches=2)


def test_the_examples_bert():
    bert = pytest.importorskip("support.bert", reason="It needs the extra `examples`.")
    config = bert.Config(16, 8, 2, 2, 16, 2, layer_norm_eps=1e-6)
    graph, params = nnx.split(bert.Bert(config, nnx.Rngs(0), jnp.float32))

    def loss(params, tokens):
        logits = nnx.merge(graph, params)(tokens, jnp.zeros((len(tokens), 1), int))
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    batches = list(np.random.default_rng(0).integers(16, size=(2, 4, 2)))
    _, state, _ = assert_takes_the_usual_steps(TX, loss, params, batches, micro_batches=2)
    assert len(jax.tree.leaves(state.layers_state.inner_state.trace)) == len(
        jax.tree.leaves(params["layers"])
    )
