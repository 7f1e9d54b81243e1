"""Eight simulated devices, and two real processes."""

import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import distributed_worker
import effort
import optax_lamb as ol
from distributed_worker import SIZES
from helpers import (
    BF16,
    OPTIMIZERS,
    assert_close,
    assert_same_bits,
    dtype_for,
    gradients,
    masters,
    random_tree,
    run,
    stepper,
)

REPLICATED = dict.fromkeys(SIZES, P())
LAYOUTS = {
    "data-parallel": REPLICATED,
    "fully sharded": dict.fromkeys(SIZES, P(("x", "y"))),
    "2-D": {"up": P("x", "y"), "down": P("y", "x"), "stack": P(None, "x", "y"), "bias": P()},
}
PARAMS, GRADS = random_tree(0, BF16, SIZES), gradients(2, BF16, SIZES)


def optimizer(axis_name=None, **options):
    """Clipping and the bounds would both show a norm that counts a replica twice."""
    layer_axes = dict.fromkeys(SIZES) | {"stack": 0}
    lamb = ol.lamb(
        0.01,
        eps=0.01,
        weight_norm_bounds=(None, 10),
        layer_axes=layer_axes,
        axis_name=axis_name,
        **options,
    )
    chain = optax.chain(ol.rescale_and_clip(max_norm=1.0, axis_name=axis_name), lamb)
    return ol.with_loss_scaling(chain, initial_scale=2, axis_name=axis_name)


def mesh_of(kind=AxisType.Auto):
    return jax.make_mesh((2, 4), ("x", "y"), (kind, kind), devices=jax.devices("cpu"))


def put(tree, mesh, specs):
    return jax.device_put(tree, {name: NamedSharding(mesh, spec) for name, spec in specs.items()})


def summary(result):
    return masters(result), ol.trust_ratios(result[1], result[0])


@pytest.fixture(scope="module")
def wanted():
    return jax.device_get(summary(run(optimizer(), PARAMS, GRADS)))


@pytest.mark.parametrize(
    ("kind", "layout", "arrangement"),
    [
        (AxisType.Auto, "fully sharded", "native"),
        (AxisType.Auto, "2-D", "native"),
        (AxisType.Auto, "2-D", "gpu"),
        (AxisType.Explicit, "data-parallel", "native"),
        (AxisType.Explicit, "fully sharded", "gpu"),
        (AxisType.Explicit, "2-D", "tpu"),
    ],
    indirect=["arrangement"],
)
def test_jit_matches_one_device(kind, layout, wanted, arrangement):
    tx, mesh = optimizer(), mesh_of(kind)
    with jax.set_mesh(mesh):
        params, *grads = (put(tree, mesh, LAYOUTS[layout]) for tree in (PARAMS, *GRADS))
        states = [tx.init(params), jax.jit(tx.init)(params)]
        result = run(tx, params, grads, states[1])
        assert_close(summary(result), wanted)
    for state in (*states, result[1]):
        for field in ("mu", "nu", "residual"):
            for name, x in optax.tree.get(state, field).items():
                assert x.sharding.is_equivalent_to(params[name].sharding, x.ndim), (field, name)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_state_over_replicated_parameters(kind, wanted):
    tx, mesh = optimizer(), mesh_of(kind)
    with jax.set_mesh(mesh):
        state = tx.init(put(PARAMS, mesh, LAYOUTS["fully sharded"]))
        params, *grads = (put(tree, mesh, REPLICATED) for tree in (PARAMS, *GRADS))
        after, state = run(tx, params, grads, state)
        assert_close(summary((after, state)), wanted)
    assert not optax.tree.get(state, "mu")["up"].sharding.is_fully_replicated
    assert kind == AxisType.Auto or after["up"].sharding.is_fully_replicated


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_types_hold_when_state_and_parameters_are_split_differently(name):
    tx = ol.with_loss_scaling(OPTIMIZERS[name](0.1))
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        both = [jax.device_put(np.ones((4, 4), dtype_for(name)), spec) for spec in (P("x"), P())]
        for params, other in (both, both[::-1]):
            state = tx.init(params)
            found = jax.jit(stepper(tx)).trace(other, state, other).out_info
            assert jax.tree.map(spec_of, found) == jax.tree.map(spec_of, (other, state))


def test_many_small_leaves_keep_their_own_shardings():
    specs = {f"bias{i}": P("y") if i % 2 else P() for i in range(10)}
    params = put(dict.fromkeys(specs, np.ones(64, np.float32)), mesh_of(), specs)
    _, state = run(ol.lamb(0.1), params, [params])
    for name, x in optax.tree.get(state, "mu").items():
        assert x.sharding.is_equivalent_to(params[name].sharding, 1), name


def spec_of(x):
    return jax.typeof(x).sharding.spec


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("name", ["sgd-stochastic", "sgd-split", "own-adamw-packed2"])
def test_random_bits_and_split_residuals_do_not_depend_on_the_layout(kind, name):
    tx, mesh = OPTIMIZERS[name](0.01), mesh_of(kind)
    alone = run(tx, *jax.device_put((PARAMS, GRADS), jax.devices("cpu")[0]))
    with jax.set_mesh(mesh):
        params, *grads = (put(tree, mesh, LAYOUTS["2-D"]) for tree in (PARAMS, *GRADS))
        assert_same_bits(run(tx, params, grads), alone)


def sharded_run(function, specs, out_specs, *trees, check_vma=True):
    mesh = mesh_of()
    mapped = jax.shard_map(
        function,
        mesh=mesh,
        in_specs=(specs,) * len(trees),
        out_specs=out_specs,
        check_vma=check_vma,
    )
    return jax.jit(mapped)(*(put(tree, mesh, specs) for tree in trees))


MIXED = {"up": P("x", "y"), "down": P("y"), "stack": P(None, "x"), "bias": P()}


@pytest.mark.parametrize(
    ("axis_name", "check_vma"),
    [(("x", "y"), True), ({"up": ("x", "y"), "down": "y", "stack": "x", "bias": None}, False)],
)
def test_shard_map_counts_replicas_once(axis_name, check_vma, wanted):
    def train(params, *grads):
        norms = ol.tree_norms(params, axis_name=axis_name)
        return *summary(run(optimizer(axis_name), params, grads)), norms

    found = sharded_run(train, MIXED, (MIXED, P(), P()), PARAMS, *GRADS, check_vma=check_vma)
    assert_close(found, (*wanted, ol.tree_norms(PARAMS)))


def test_pmap_with_sharded_and_replicated_leaves(wanted):
    axes = {"up": 0, "down": None, "stack": 1, "bias": None}
    tx = optimizer({name: None if axis is None else "i" for name, axis in axes.items()})

    def shards(tree):
        return {
            k: np.stack([x] * 8 if axes[k] is None else np.split(x, 8, axes[k]))
            for k, x in tree.items()
        }

    train = jax.pmap(lambda p, g: masters(run(tx, p, g)), "i", devices=jax.devices("cpu"))
    assert_close(train(shards(PARAMS), [shards(g) for g in GRADS]), shards(wanted[0]))


def test_shards_of_one_tensor_share_a_ratio():
    tx, w = ol.lamb(0.01, axis_name="y"), {"w": jnp.array([1.0, 1.0, 1.0, 100.0])}
    specs = {"w": P("y")}
    found = sharded_run(
        lambda w: tx.update(optax.tree.ones_like(w), tx.init(w), w)[0], specs, specs, w
    )
    np.testing.assert_allclose(found["w"], -0.50007, atol=1e-5)


def test_an_inf_on_one_shard_makes_all_skip():
    def train(params, grads):
        params, state = run(optimizer(("x", "y")), params, [grads])
        return params, state.total_skipped

    grads = GRADS[0] | {"up": GRADS[0]["up"].at[0, 0].set(jnp.inf)}
    assert_same_bits(sharded_run(train, MIXED, (MIXED, P()), PARAMS, grads), (PARAMS, jnp.int32(1)))


def test_replicas_stay_identical_under_stochastic_rounding():
    tx = optimizer(("x", "y"), master_weights="stochastic", moment_dtype=BF16)
    after = sharded_run(lambda p, *g: run(tx, p, g)[0], MIXED, MIXED, PARAMS, *GRADS)
    for name, copies in (("bias", 8), ("down", 2)):
        first, *others = after[name].addressable_shards
        replicas = [shard.data for shard in others if shard.index == first.index]
        assert_same_bits(replicas, [first.data] * (copies - 1))
        assert (np.asarray(after[name]) != np.asarray(PARAMS[name])).any()


def test_two_processes_match_one(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    script = distributed_worker.__file__
    workers = [
        subprocess.Popen(
            [sys.executable, script, address, str(i), tmp_path], env=effort.low_in_a_new_process()
        )
        for i in (0, 1)
    ]
    try:
        assert [worker.wait(timeout=180) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    wanted = masters(run(OPTIMIZERS["scaled"](0.01), PARAMS, GRADS))
    halves = [np.load(tmp_path / f"{i}.npz") for i in (0, 1)]
    assert_close({name: np.concatenate([half[name] for half in halves]) for name in SIZES}, wanted)


def test_derivatives_on_explicit_axes_match_one_device(arrangement):
    tx, mesh = ol.lamb(0.1, eps_root=1e-4), mesh_of(AxisType.Explicit)
    chain = optax.chain(ol.rescale_and_clip(max_norm=1.0), tx)
    params, grads = (random_tree(i, shapes={"up": (128, 128)}) for i in (0, 1))

    def loss(params, grads):
        return (run(chain, params, [grads])[0]["up"] ** 3).sum()

    wanted = jax.device_get(jax.jit(jax.grad(loss, (0, 1)))(params, grads))
    with jax.set_mesh(mesh):
        inputs = (put(tree, mesh, {"up": P("x", "y")}) for tree in (params, grads))
        assert_close(jax.jit(jax.grad(loss, (0, 1)))(*inputs), wanted, 2e-5)
