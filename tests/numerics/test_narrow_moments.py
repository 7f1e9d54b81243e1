"""`moment_dtype` and `moments` of `with_master_weights`."""

from collections import namedtuple
from typing import NamedTuple

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from optax import contrib

import optax_lamb as ol
from benchmarks.counts import compiled
from helpers import (
    BF16,
    F32,
    arranged_for,
    assert_close,
    assert_same_bits,
    gradients,
    masters,
    random_tree,
    relative_distance,
    run,
    stepper,
)
from reference import f64

SHAPES = {"w": (16, 8), "b": (8,)}
PARAMS, GRADS = random_tree(0, BF16, SHAPES), gradients(6, BF16, SHAPES)


def narrowed(inner, **options):
    return ol.with_master_weights(inner, **{"storage": "split8", "moment_dtype": BF16} | options)


def narrow_paths(state):
    pairs = jax.tree.leaves_with_path(state.inner_state)
    return {
        jax.tree_util.keystr(k, simple=True, separator="/") for k, x in pairs if x.dtype == BF16
    }


def test_fields_are_found_in_any_nesting_and_of_any_shape():
    groups = {"w": optax.masked(optax.sm3(0.1), True), "b": optax.novograd(0.1)}
    inner = optax.MultiSteps(optax.partition(groups, {"w": "w", "b": "b"}), 2)
    _, state = run(narrowed(inner), PARAMS, GRADS[:2])
    found = {path.split("/0/", 1)[1] for path in narrow_paths(state)}
    assert found == {"nu/w", "mu/b", "nu/b"}


class Gaussian(NamedTuple):
    mu: jax.Array


@pytest.mark.parametrize("container", [dict, Gaussian])
def test_a_parameter_or_a_label_with_a_moments_name_is_no_field(container):
    params = container(mu=PARAMS["w"])
    inner = optax.partition({"nu": optax.chain(optax.adagrad(0.1), optax.trace(0.9))}, "nu")
    _, state = run(narrowed(inner), params, [params])
    assert narrow_paths(state) == {"inner_states/nu/inner_state/1/trace/mu"}


@flax.struct.dataclass
class UsersClass:
    mu: object
    nu: float
    start: object


@pytest.mark.parametrize("container", [dict, UsersClass, namedtuple("UsersTuple", "mu nu start")])
def test_a_users_own_state_has_its_moment_narrowed_and_its_scalar_kept(container):
    def init(params):
        return container(mu=optax.tree.zeros_like(params), nu=0.9, start=params)

    def update(grads, state, params):
        old = state if container is dict else {x: getattr(state, x) for x in ("mu", "nu", "start")}
        mu = optax.tree.add_scale(grads, old["nu"], old["mu"])
        return mu, container(**old | {"mu": mu})

    inner = optax.chain(optax.GradientTransformation(init, update), optax.scale(-0.01))
    params, *grads = ({"mu": x["w"]} for x in (PARAMS, *GRADS))
    found = run(narrowed(inner, dither=False), params, grads)
    assert narrow_paths(found[1]) == {"0/mu/mu"}
    wanted = masters(run(ol.with_master_weights(optax.sgd(0.01, 0.9)), params, grads))
    assert relative_distance(masters(found), wanted, params) < 0.01


def test_counts_settings_and_copies_stay_even_if_they_are_named():
    inner = optax.inject_hyperparams(contrib.schedule_free_adamw, ("state_dtype", "warmup_steps"))
    tx = narrowed(inner(0.1), moments=["nu", "z", "count", "b1", "hyperparams"])
    assert {path.split("/")[-2] for path in narrow_paths(tx.init(PARAMS))} == {"nu"}


def test_float64_and_complex_moments_stay_wide(x64):
    params = {"a": jnp.ones(2, F32), "b": jnp.ones(2, jnp.float64), "c": jnp.ones(2, jnp.complex64)}
    _, state = run(narrowed(optax.sgd(0.1, 0.9)), params, [params] * 2)
    assert [x.dtype for x in jax.tree.leaves(state.inner_state)] == [BF16, "float64", "complex64"]


def test_the_inner_optimizer_steps_in_float32_and_is_rounded_without_bias():
    """Each trace lies a quarter of a gap above 1, so one in four should round up."""
    zeros, value = {name: jnp.zeros(2**16, F32) for name in "ab"}, 1 + 2**-9
    inner = optax.chain(optax.trace(0.0), optax.trace(0.0))
    coins = []
    for key in (0, 1):
        tx = narrowed(inner, key=key)
        state = tx.init(zeros)
        for _ in range(2):
            updates, state = tx.update(optax.tree.full_like(zeros, value), state, zeros)
            assert (updates["a"] == value).all()
            coins += [(f64(x) - 1) * 2**7 for x in jax.tree.leaves(state.inner_state)]
    assert abs(np.mean(coins, axis=1) - 0.25).max() < 4.5 * 0.433 / 2**8
    assert abs(np.corrcoef(coins) - np.eye(len(coins))).max() < 4.5 / 2**8


def test_a_leaf_with_no_gradient_keeps_its_moments():
    tx = narrowed(optax.adam(0.1))
    params, state = run(tx, PARAMS, GRADS[:2])
    _, later = run(tx, params, [GRADS[2] | {"b": None}], state)
    before, after = (optax.tree.get(x, "mu") for x in (state, later))
    assert_same_bits(after["b"], before["b"])
    assert (after["w"] != before["w"]).any()


def test_linens_boxes_change_no_bit():
    tx = narrowed(optax.lion(0.1))
    boxed = jax.tree.map(lambda x: nn.Partitioned(x, (None,) * x.ndim), PARAMS)
    grads = [jax.tree.unflatten(jax.tree.structure(boxed), jax.tree.leaves(x)) for x in GRADS]
    assert_same_bits(*map(jax.tree.leaves, (run(tx, boxed, grads), run(tx, PARAMS, GRADS))))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"moment_dtype": "packed2"}, ValueError, r"scale_by_adam\(.*optax.partition"),
        ({"moment_dtype": "packed2"}, ValueError, r"scale_by_adam\(.*packed2.*optax.partition"),
        ({"moment_dtype": jnp.float16}, ValueError, "`moment_dtype` must be .* underflows"),
        ({"moments": None}, TypeError, "`moments` must be names"),
        ({"moments": [0]}, TypeError, "`moments` must be names"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        narrowed(optax.lion(0.1), **options)


@pytest.mark.parametrize(
    "inner",
    [optax.lion(0.1, mu_dtype=BF16), ol.adamw(0.1, moment_dtype=BF16)],
    ids=["optax", "ours"],
)
def test_a_moment_is_not_narrowed_twice(inner):
    with pytest.raises(ValueError, match=r"\.mu` of leaf 'b' itself.*Leave out"):
        narrowed(inner).init(PARAMS)


def test_the_warning_points_at_the_caller_and_spares_an_empty_tree(recwarn):
    tx = narrowed(optax.adagrad(0.1))
    tx.init({})
    assert not recwarn
    with pytest.warns(UserWarning, match="does nothing.*sum_of_squares") as caught:
        tx.init(PARAMS)
    assert caught[0].filename == __file__


def test_a_state_of_another_mode_is_refused():
    inner = optax.lion(0.1)
    wide, tx = narrowed(inner, moment_dtype=F32), narrowed(inner)
    with pytest.raises(ValueError, match=r"\.mu` of leaf 'b' is float32.*`convert_state`"):
        tx.update(PARAMS, wide.init(PARAMS), PARAMS)
    for saved, target in ((wide, tx), (tx, wide)):
        with pytest.raises(ValueError, match=r"mu/b' was saved as .*moment_dtype='bfloat16'"):
            ol.check_saved_state(saved.init(PARAMS), target.init(PARAMS))


@pytest.mark.parametrize("inner", [contrib.muon(0.01), optax.sgd(0.01, 0.9)], ids=["muon", "sgd"])
def test_a_run_is_converted_to_it_and_back(inner):
    wide, tx = ol.with_master_weights(inner), narrowed(inner)
    halfway, wanted = run(wide, PARAMS, GRADS[:3]), masters(run(wide, PARAMS, GRADS))
    params, state = ol.convert_state(halfway[1], halfway[0], tx)
    assert_close(state.inner_state, halfway[1].inner_state, 2**-8)
    params, state = run(tx, params, GRADS[3:5], state)
    params, back = ol.convert_state(state, params, wide)
    assert_same_bits(back.inner_state, optax.tree.cast_like(state.inner_state, back.inner_state))
    found, afresh = run(wide, params, GRADS[5:], back), run(tx, halfway[0], GRADS[3:])
    assert relative_distance(masters(found), wanted, masters(halfway)) < 0.03
    assert relative_distance(masters(afresh), wanted, masters(halfway)) > 0.3


def test_conversion_still_sees_the_options_of_our_transforms_inside():
    old = optax.sgd(0.25, 0.5)
    _, state = run(old, PARAMS, GRADS[:1])
    _, new = ol.convert_state(state, PARAMS, narrowed(ol.momentum_sgd(0.25, 0.5)))
    assert_same_bits(optax.tree.get(new, "trace"), optax.tree.scale(0.25, GRADS[0]))


def test_dither_changes_no_moment():
    plain, dithered = (narrowed(optax.lion(1e-4), dither=x) for x in (False, True))
    (stuck, state), (moved, other) = (run(tx, PARAMS, GRADS) for tx in (plain, dithered))
    assert_same_bits(other.inner_state, state.inner_state)
    large = abs(PARAMS["w"]) > 0.5  # These have moved by less than half a gap.
    assert (stuck["w"] == PARAMS["w"])[large].all() and (moved["w"] != PARAMS["w"])[large].any()


def test_check_precision_passes_it_with_a_master_and_not_without():
    ol.check_precision(narrowed(optax.lion(1e-4)), PARAMS)
    with pytest.raises(ValueError, match="loses steps"):
        ol.check_precision(narrowed(optax.lion(1e-4), storage=None), PARAMS)


def test_the_gpus_version_can_be_mapped_exported_and_run_per_shard():
    tx = narrowed(optax.lion(0.01))
    step = stepper(tx)
    inputs = PARAMS["w"], tx.init(PARAMS["w"]), GRADS[0]["w"]
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    with jax.default_device(mesh.devices[0]):
        inputs = jax.device_get(inputs)
        wanted = jax.jit(step)(*inputs)
    specs = jax.tree.map(lambda x: jax.P("x") if x.ndim else jax.P(), inputs)
    jax.export.export(jax.jit(step), platforms=["cuda"])(*inputs)
    with arranged_for("gpu"), jax.default_device(mesh.devices[0]):
        stacked = jax.jit(jax.vmap(step))(*jax.tree.map(lambda x: x[None], inputs))
        per_shard = jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=specs[:2])
        found = jax.jit(per_shard)(*inputs)
    assert_same_bits(jax.tree.map(lambda x: x[0], stacked), wanted)
    assert_close(masters(found), masters(wanted), 2**-14)  # Each shard counts positions from 0.


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [jax.P("x", "y"), jax.P(None, ("x", "y"))], ids=["2-D", "columns"])
def test_on_a_mesh_it_has_the_same_bits_and_no_collective(kind, spec):
    tx, devices = narrowed(optax.lion(0.01)), jax.devices("cpu")
    trees = [x["w"] for x in (PARAMS, *GRADS)]
    params, *grads = jax.device_put(trees, devices[0])
    alone = run(tx, params, grads)
    with jax.set_mesh(jax.make_mesh((2, 4), ("x", "y"), (kind, kind), devices=devices)):
        params, *grads = jax.device_put(trees, spec)
        found = _, state = run(tx, params, grads, jax.jit(tx.init)(params))
        text = jax.jit(stepper(tx)).lower(params, state, params).compile().as_text()
    assert_same_bits(found, alone)
    assert optax.tree.get(state, "mu").sharding.is_equivalent_to(params.sharding, 2)
    assert not compiled.COLLECTIVE.search(text)
