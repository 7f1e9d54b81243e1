import equinox as eqx
import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import optax_lamb as ol
from helpers import (
    BF16,
    F32,
    OPTIMIZERS,
    assert_close,
    masters,
    random_tree,
    stepper,
)

pytestmark = pytest.mark.effort("low")
X = random_tree(0, shapes={"x": (16, 8)})["x"]
WEIGHTS = ol.exclude_by_name("bias", "norm")


def error(y):
    return jnp.mean((y.astype(F32) - X[::-1]) ** 2)


class Net(nnx.Module):
    """Half-precision and float32 parameters."""

    def __init__(self, kernel_init=None):
        options = {"kernel_init": kernel_init} if kernel_init else {}
        self.value = nnx.Linear(8, 8, param_dtype=BF16, rngs=nnx.Rngs(0), **options)
        self.norm = nnx.LayerNorm(8, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.norm(self.value(x))


def train_nnx(model, tx, steps=3, forward=lambda model: model(X)):
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: error(forward(model)))(model))

    for _ in range(steps):
        step(model, optimizer)
    return nnx.state(model, nnx.Param), optimizer.opt_state


@pytest.mark.parametrize("name", ["lamb-split", "lamb-stochastic", "sgd-float32", "scaled"])
def test_nnx_optimizer_equals_the_functional_loop(name):
    tx = OPTIMIZERS[name](0.01)
    graph, params = nnx.split(Net())
    state, step = tx.init(params), stepper(tx)
    grad = jax.grad(lambda params: error(nnx.merge(graph, params)(X)))
    train = jax.jit(lambda p, s: step(p, s, grad(p)))
    for _ in range(3):
        params, state = train(params, state)
    found = train_nnx(Net(), tx)
    assert_close(masters(found), masters((params, state)))
    if name != "sgd-float32":
        assert_close(ol.trust_ratios(*found[::-1]), ol.trust_ratios(state, params))


@pytest.mark.parametrize("mask", [WEIGHTS, WEIGHTS(nnx.state(Net())), ol.exclude_by_name("value")])
def test_nnx_masks_are_the_same_in_init_and_update(mask):
    before = nnx.state(Net(), nnx.Param)
    tx = ol.momentum_sgd(1.0, weight_decay=0.5, mask=mask)
    after, _ = train_nnx(Net(), tx, 1, lambda model: X)
    by_module = callable(mask) and mask is not WEIGHTS
    assert_close(
        after["value"]["kernel"][...], before["value"]["kernel"][...] * (1 if by_module else 0.5)
    )
    assert_close(after["norm"]["scale"][...], np.full(8, 0.5 if by_module else 1))


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_nnx_partitioned_kernels(kind):
    if flax.__version__ == "0.12.0" and kind == jax.sharding.AxisType.Explicit:
        pytest.skip("This Flax cannot build a layer on explicit axes.")
    tx, init = ol.lamb(0.01, mask=WEIGHTS, weight_decay=0.1), nnx.initializers.lecun_normal()
    wanted = masters(train_nnx(Net(), tx))
    with jax.set_mesh(jax.make_mesh((8,), ("model",), (kind,), devices=jax.devices("cpu"))):
        model = Net(nnx.with_partitioning(init, (None, "model")))
        params, state = train_nnx(model, tx)
        found = ol.master_params(state, params)
    assert state.residual["value"]["kernel"][...].sharding.spec == jax.P(None, "model")
    assert_close(jax.tree.leaves(found), jax.tree.leaves(wanted), 1e-4)  # The gradients are bf16.


def test_a_traced_state_under_a_mesh_still_mirrors_nnx_parameters():
    tx, params = ol.lamb(0.1), nnx.state(Net())
    with jax.set_mesh(jax.sharding.Mesh(jax.devices("cpu"), "x")):
        state = jax.eval_shape(tx.init, params)
    mapped = optax.tree.map_params(tx, lambda _, x: x, state, params, is_leaf=lambda x: x is None)
    assert_close(mapped.residual, params, 0)


def test_an_nnx_scan_follows_its_unrolled_twin():
    def layer(key):
        return nnx.Linear(8, 8, rngs=nnx.Rngs(key))

    keys = jax.random.split(jax.random.key(0), 3)
    scan = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    stacked, state = train_nnx(
        nnx.vmap(layer)(keys), ol.lamb(0.05, layer_axes=0), 5, lambda m: scan(X, m)
    )
    unrolled, _ = train_nnx(nnx.Sequential(*map(layer, keys)), ol.lamb(0.05), 5)
    for name in ("kernel", "bias"):
        assert_close(
            stacked[name][...], np.stack([unrolled["layers"][i][name][...] for i in range(3)]), 1e-5
        )
    assert ol.trust_ratios(state, stacked)["kernel"].shape == (3,)


def train_linen(apply, params, tx):
    state = TrainState.create(apply_fn=apply, params=params, tx=tx)
    step = jax.jit(lambda s: s.apply_gradients(grads=jax.grad(lambda p: error(apply(p)))(s.params)))
    for _ in range(5):
        state = step(state)
    return ol.master_params(state.opt_state, state.params)


def test_a_linen_scan_follows_its_unrolled_twin():
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _=None):
            return nn.Dense(8, param_dtype=BF16, dtype=F32)(x), None

    def unrolled(layers):
        x = X
        for params in layers:
            x, _ = Layer().apply(params, x)
        return x

    model = nn.scan(Layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)()
    params = model.init(jax.random.key(0), X, None)
    layers = [jax.tree.map(lambda x, i=i: x[i], params) for i in range(3)]
    tx = ol.lamb(0.05, layer_axes=0, dither=False)  # Dither depends on the place in the leaf.
    stacked = train_linen(lambda p: model.apply(p, X, None)[0], params, tx)
    twin = train_linen(unrolled, layers, ol.lamb(0.05, dither=False))
    assert_close(stacked, jax.tree.map(lambda *x: np.stack(x), *twin), 1e-5)


def test_linen_attention_biases_are_excluded_by_name():
    init = nn.with_partitioning(nn.initializers.ones, (None, None))
    params = nn.MultiHeadDotProductAttention(2, bias_init=init).init(jax.random.key(0), X)["params"]
    mask = nn.unbox(WEIGHTS(params))
    assert params["query"]["bias"].value.ndim == 2
    assert mask == dict.fromkeys(params, {"kernel": True, "bias": False})  # noqa: RUF024


@pytest.mark.parametrize("filtered", [True, False])
def test_equinox_models_keep_their_dtypes_and_learn(filtered):
    model = eqx.nn.MLP(8, 8, 16, 1, dtype=BF16, key=jax.random.key(0))
    params = eqx.filter(model, eqx.is_inexact_array)
    tx = ol.lamb(0.02, weight_decay=0.1, mask=WEIGHTS(params))  # This mask is a callable module.

    @eqx.filter_jit
    def step(model, state):
        loss, grads = eqx.filter_value_and_grad(lambda model: error(jax.vmap(model)(X)))(model)
        updates, state = tx.update(
            grads, state, eqx.filter(model, eqx.is_array) if filtered else model
        )
        return eqx.apply_updates(model, updates), state, loss

    state, losses = tx.init(params), []
    for _ in range(30):
        model, state, loss = step(model, state)
        losses.append(loss)
    assert model.layers[0].weight.dtype == BF16
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.skipif(not hasattr(nnx, "var_defaults"), reason="This Flax has no such modes.")
@pytest.mark.parametrize("mode", ["hijax", "ref"])
def test_nnx_variables_in_other_modes(mode):
    tx = ol.lamb(0.01, weight_decay=0.1, mask=WEIGHTS)
    grads = nnx.grad(lambda model: error(model(X)))(Net())

    def train():
        model = Net()
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        for _ in range(2):
            optimizer.update(model, grads)
        return jax.tree.leaves(ol.master_params(optimizer.opt_state, nnx.state(model)))

    wanted = train()
    with nnx.var_defaults(**{mode: True}):
        assert_close(train(), wanted)


@pytest.mark.parametrize("storage", ["float32", "stochastic"])
@pytest.mark.parametrize(
    "maker", [lambda f: f, nnx.jit, "abstract"], ids=["eager", "jit", "abstract"]
)
def test_every_variable_of_an_nnx_state_holds_an_array(storage, maker):
    """Tunix's trainer asks each one for its dtype."""

    def build():
        return nnx.Optimizer(Net(), ol.adamw(0.1, master_weights=storage), wrt=nnx.Param)

    optimizer = nnx.eval_shape(build) if maker == "abstract" else maker(build)()
    assert optimizer.opt_state.residual["norm"]["scale"] is None
    variables = [x for _, x in nnx.to_flat_state(nnx.state(optimizer))]
    assert len(variables) == 3 + 2 * 4 + (2 if storage == "float32" else 0)
    assert all(x.dtype.itemsize == 4 for x in variables)
