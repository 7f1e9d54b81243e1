"""Starting a run from full-precision weights."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding

import nnx_cases
import optax_lamb as ol
from helpers import (
    BF16,
    F16,
    F32,
    HOST_MEMORY_WORKS,
    assert_close,
    assert_same_bits,
    gradients,
    masters,
    most_live_bytes,
    random_tree,
    relative_distance,
    run,
    stepper,
)

SHAPES = {"kernel": (8, 16)}
WEIGHTS = random_tree(0, F32, SHAPES, 0.02)
TX = ol.lamb(1e-4)


def start(tx, weights=WEIGHTS, dtype=BF16):
    params = optax.tree.cast(weights, dtype)
    return ol.set_master_params(tx.init(params), params, weights)


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("storage", ["float32", "split"])
def test_the_masters_are_the_weights(storage, dtype):
    ties = np.float32([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, -(1 + 3 * 2**-11), 0, 1e-4, np.inf])
    weights = {"kernel": np.concatenate([ties, np.linspace(-9, 9, 120, dtype="f")])}
    params, state = start(ol.lamb(0.1, master_weights=storage), weights, dtype)
    assert params["kernel"].dtype == dtype
    assert_same_bits(masters((params, state)), weights)
    np.testing.assert_allclose(np.float32(params["kernel"]), weights["kernel"], 2**-8)


@pytest.mark.parametrize("storage", ["stochastic", None])
def test_with_no_residual_the_weights_are_rounded_to_nearest(storage):
    params, _ = start(ol.lamb(0.1, master_weights=storage))
    assert_same_bits(params, optax.tree.cast(WEIGHTS, BF16))


@pytest.mark.parametrize(
    "tx",
    [TX, ol.with_master_weights(optax.contrib.schedule_free_sgd(2e-6))],
    ids=["lamb", "an optimizer with its own copy of the weights"],
)
def test_a_short_fine_tuning_follows_float32(tx):
    grads, step = gradients(20, BF16, SHAPES), jax.jit(stepper(tx))
    wanted, _ = run(tx, WEIGHTS, grads)
    params, state = start(tx)
    found, control = (masters(run(tx, params, grads, x, lambda _: step)) for x in (state, None))
    assert relative_distance(found, wanted, WEIGHTS) < 0.01
    assert relative_distance(control, wanted, WEIGHTS) > 0.5


@pytest.mark.parametrize("compiler", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_the_rest_of_a_nested_state_stays(compiler):
    groups = {"a": TX, "b": ol.momentum_sgd(0.1, master_weights="split")}
    labels = {"a": "a", "b": "b", "full": "a", "kept": "b"}
    tx = ol.with_loss_scaling(optax.partition(groups, labels), initial_scale=1)
    params = {k: jnp.ones(4, F32 if k == "full" else BF16) for k in labels}
    params, state = run(tx, params, [params])
    weights = {k: None if k == "kept" else np.float32([0.1, 0.2, 0.3, 0.4]) for k in labels}
    new = compiler(ol.set_master_params)(state, params, weights)
    assert_same_bits(masters(new), weights | {"kept": masters((params, state))["kept"]})
    rest = [optax.tree.set(x, residual=None) for x in (new[1], state)]
    assert_same_bits(*rest)


def test_the_arguments_may_be_donated_afterwards():
    weights = {"half": WEIGHTS["kernel"], "full": jnp.ones(3)}
    params = {"half": WEIGHTS["kernel"].astype(BF16), "full": jnp.zeros(3)}
    new = ol.set_master_params(TX.init(params), params, weights)
    jax.jit(lambda x: x, donate_argnums=0)(new)
    assert (weights["full"] == 1).all()


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_shardings_and_host_memory_stay(kind):
    if kind == AxisType.Explicit and not HOST_MEMORY_WORKS:
        pytest.skip("This jax cannot move such an array from the host.")
    mesh = jax.make_mesh((8,), ("x",), (kind,), devices=jax.devices("cpu"))
    params = jax.device_put(optax.tree.cast(WEIGHTS, BF16), NamedSharding(mesh, jax.P()))
    on_host = NamedSharding(mesh, jax.P("x"), memory_kind="pinned_host")
    state = TX.init(params)
    state = state._replace(residual=jax.device_put(state.residual, on_host))
    new = ol.set_master_params(state, params, jax.device_get(WEIGHTS))
    assert_same_bits(masters(new), WEIGHTS)
    assert new[0]["kernel"].sharding == params["kernel"].sharding
    assert new[1].residual["kernel"].sharding == on_host


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_under_jit_weights_from_the_host_are_sharded_as_the_old_ones(kind):
    mesh = jax.make_mesh((8,), ("x",), (kind,), devices=jax.devices("cpu"))
    params = jax.device_put(optax.tree.cast(WEIGHTS, BF16), NamedSharding(mesh, jax.P("x")))
    new = jax.jit(ol.set_master_params)(TX.init(params), params, jax.device_get(WEIGHTS))
    assert_same_bits(masters(new), WEIGHTS)
    for x in (new[0]["kernel"], new[1].residual["kernel"]):
        assert x.sharding.is_equivalent_to(params["kernel"].sharding, 2)


@pytest.mark.parametrize("mode", [{"ref": False}, {"hijax": True}, {"ref": True}], ids=str)
def test_an_nnx_optimizer(mode):
    if not hasattr(nnx, "var_defaults"):
        pytest.skip("This Flax has no such modes.")
    weights = jax.tree.map(lambda x: x.astype(F32) + 1e-5, nnx.state(nnx_cases.Model()))
    with nnx.var_defaults(**mode):
        model, optimizer = nnx_cases.build()
        before = jax.tree.structure(nnx.state(optimizer))
        params, state = ol.set_master_params(optimizer.opt_state, nnx.state(model), weights)
        nnx.update(model, params)
        optimizer.opt_state = state
        found = ol.master_params(optimizer.opt_state, nnx.state(model))
        assert jax.tree.structure(nnx.state(optimizer)) == before
    assert_close(jax.tree.leaves(found), jax.tree.leaves(weights), 0)


def test_linen_boxes_and_equinox_modules():
    init = nn.with_partitioning(nn.initializers.normal(), (None, None))
    linen = nn.Dense(3, kernel_init=init).init(jax.random.key(0), jnp.ones(2))
    assert_same_bits(masters(start(TX, linen)), linen)
    full = eqx.nn.MLP(2, 2, 2, 0, key=jax.random.key(0))
    half = jax.tree.map(lambda x: x.astype(BF16) if eqx.is_array(x) else x, full)
    model, state = ol.set_master_params(TX.init(eqx.filter(half, eqx.is_array)), half, full)
    assert model.layers[0].weight.dtype == BF16
    assert eqx.tree_equal(ol.master_params(state, model), full)


HALF = optax.tree.cast(WEIGHTS, F16)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((TX.init(HALF), HALF, {"kernel": np.ones(3)}), r"`weights` of leaf 'kernel' has shape"),
        ((TX.init(HALF), HALF, {"other": np.ones(3)}), "`weights` has no leaf 'kernel'"),
        ((TX.init(HALF), HALF, optax.tree.scale(1e8, WEIGHTS)), "'kernel' .* large for float16"),
        ((optax.adam(0.1).init(HALF), HALF, WEIGHTS), "with_master_weights"),
        ((HALF, TX.init(HALF), WEIGHTS), "in this order"),
        ((TX.init(HALF), WEIGHTS, WEIGHTS), "residual of 'kernel' fits no"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ol.set_master_params(*arguments)


def test_the_devices_hold_one_of_the_weights_at_a_time():
    weights, tx = [np.full(4096, 1.001, np.float32)] * 32, ol.adamw(0.1, master_weights="split8")
    params = jax.device_put([np.ones(4096, BF16) for _ in weights], jax.devices()[0])
    weights, state = [x.copy() for x in weights], tx.init(params)
    _, live = most_live_bytes(lambda: ol.set_master_params(state, params, weights))
    # The results take 3 bytes for each parameter, and float32 copies of all would take 4 more.
    assert 3 <= live / (32 * 4096) < 3.5
