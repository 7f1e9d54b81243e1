"""Carrying a run over to another storage, or from Optax."""

import functools
import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding

import nnx_cases
import optax_lamb as ol
from codec_table import BUFFERS, MASTERS, MOMENTS
from helpers import (
    BF16,
    F16,
    F32,
    HOST_MEMORY_WORKS,
    STORAGES,
    assert_close,
    assert_same_bits,
    gradients,
    masters,
    random_tree,
    relative_distance,
    run,
)

SHAPES = {"kernel": (8, 16)}
PARAMS, GRADS = random_tree(0, BF16, SHAPES), gradients(8, BF16, SHAPES)
RATE = optax.linear_schedule(0.01, 0.002, 8)


def convert(result, tx):
    params, state = result
    return ol.convert_state(state, params, tx)


def types(tree):
    return jax.tree.map(lambda x: (x.shape, x.dtype), tree)


@pytest.fixture(scope="module")
def halfway():
    return run(ol.lamb(RATE), PARAMS, GRADS[:4])


def test_between_every_pair_of_storages():
    """Without dither, a conversion is a rounding to nearest and nothing else."""
    lamb = functools.partial(ol.lamb, RATE, dither=False)
    halfway = run(lamb(), PARAMS, GRADS[:4])
    modes = list(itertools.product(STORAGES, MOMENTS))
    txs = {mode: lamb(master_weights=mode[0], moment_dtype=mode[1]) for mode in modes}
    for first in modes:
        old = convert(halfway, txs[first])
        for second in modes:
            new = convert(old, txs[second])
            assert types(new) == types((PARAMS, jax.eval_shape(txs[second].init, PARAMS)))
            assert_close(masters(new), masters(old), MASTERS[second[0]].error)
            found, wanted = (convert(x, ol.lamb(RATE))[1] for x in (new, halfway))
            lost = BUFFERS[first[1]].error + BUFFERS[second[1]].error
            assert_close(found.inner_state, wanted.inner_state, lost)
            assert found.rounding_step == 4
        assert_same_bits(convert(old, txs[first]), old)


@pytest.mark.parametrize(
    ("storage", "moments", "noise"), [("split", BF16, 0.01), ("split8", "packed2", 0.1)]
)
def test_the_run_goes_on_in_a_smaller_storage(halfway, storage, moments, noise):
    tx = ol.lamb(RATE, master_weights=storage, moment_dtype=moments)
    wanted = masters(run(ol.lamb(RATE), PARAMS, GRADS))
    params, state = convert(halfway, tx)
    found, afresh = (masters(run(tx, params, GRADS[4:], x)) for x in (state, None))
    assert relative_distance(found, wanted, masters(halfway)) < noise
    assert relative_distance(afresh, wanted, masters(halfway)) > 0.5


def test_a_master_on_a_tie_keeps_its_value_though_the_storages_round_it_differently():
    weights = jnp.float32([1 + 2**-8, -1 - 2**-8])
    params = weights.astype(BF16)
    old = ol.set_master_params(ol.lamb(0.1).init(params), params, weights)
    new = convert(old, ol.lamb(0.1, master_weights="split"))
    assert (new[0] != old[0]).all()
    assert_same_bits(masters(new), weights)


def wrapped(tx):
    inner = optax.MultiSteps(optax.chain(optax.clip(2.0), tx), 3)
    return ol.with_loss_scaling(inner, initial_scale=1, growth_interval=3)


def injected(factory):
    return optax.inject_hyperparams(factory, hyperparam_dtype=F32)(RATE)


PAIRS = {
    "lamb": (optax.lamb(RATE, weight_decay=0.1), ol.lamb(RATE, weight_decay=0.1)),
    "back to lamb": (ol.lamb(RATE), optax.lamb(RATE)),
    "adamw": (optax.adamw(RATE), ol.adamw(RATE)),
    "wrapped adamw": (optax.adamw(RATE), ol.with_master_weights(optax.adamw(RATE))),
    "sgd": (optax.sgd(RATE, 0.9), ol.momentum_sgd(RATE, lr_in_momentum=False)),
    "sgd, whose trace lacks the rate": (optax.sgd(0.01, 0.9), ol.momentum_sgd(0.01)),
    "amid an accumulation": (wrapped(optax.lamb(RATE)), wrapped(ol.lamb(RATE))),
    "injected": (injected(optax.lamb), injected(ol.lamb)),
    "new wrappers": (
        optax.lamb(RATE),
        ol.with_loss_scaling(optax.chain(optax.clip(9.0), ol.lamb(RATE)), initial_scale=1),
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_a_run_of_optax_goes_on(name):
    (old, new), params, grads = PAIRS[name], *optax.tree.cast((PARAMS, GRADS), F32)
    middle = run(old, params, grads[:4])
    wanted, _ = run(old, middle[0], grads[4:], middle[1])
    params, state = convert(middle, new)
    assert relative_distance(run(new, params, grads[4:], state)[0], wanted, params) < 1e-4


def test_groups_keep_their_own_counts():
    def groups(lamb):
        late = optax.conditionally_mask(lamb, lambda step: step >= 2)
        return optax.partition({"now": lamb, "late": late}, {"a": "now", "b": "late"})

    params = {"a": jnp.ones(2), "b": jnp.ones(2)}
    old = run(groups(optax.lamb(0.1)), params, [params] * 3)
    states = convert(old, groups(ol.lamb(0.1)))[1].inner_states
    assert [optax.tree.get(states[k], "count") for k in ("now", "late")] == [3, 1]
    with pytest.raises(ValueError, match="does not keep them apart"):
        convert(old, optax.conditionally_mask(ol.lamb(0.1), lambda step: True))


def test_a_leaf_cannot_move_to_a_group_with_another_count():
    def groups(label_of_c):
        late = optax.conditionally_mask(optax.adam(0.1), lambda step: step >= 2)
        labels = {"a": "now", "b": "late", "c": label_of_c}
        return optax.partition({"now": optax.adam(0.1), "late": late}, labels)

    params = dict.fromkeys("abc", jnp.ones(2))
    with pytest.raises(ValueError, match="does not keep them apart"):
        convert(run(groups("late"), params, [params] * 3), groups("now"))


def next_step(tx, params, state):
    return tx.update(optax.tree.ones_like(params), state, params)[0]


def test_each_group_of_sgd_gets_the_rate_into_its_trace_once():
    def groups(second):
        return optax.partition({"a": ol.momentum_sgd(0.01), "b": second}, {"a": "a", "b": "b"})

    params = dict.fromkeys("ab", jnp.ones(1))
    old = run(groups(optax.sgd(0.01, 0.9)), params, [params] * 50)
    for tx in (groups(ol.momentum_sgd(0.01)), groups(optax.sgd(0.01, 0.9))):
        assert_close(
            next_step(tx, *convert(old, tx)), optax.tree.full_like(params, -0.1 * (1 - 0.9**51))
        )


def test_the_trace_of_optax_sgd_gets_the_rate_of_the_next_step():
    theirs, ours, params = optax.sgd(RATE, 0.9), ol.momentum_sgd(RATE), jnp.ones(1)
    old = run(theirs, params, [params] * 4)
    assert_close(next_step(ours, *convert(old, ours)), next_step(theirs, *old))


def test_the_trace_of_lars_is_not_taken_for_that_of_sgd():
    with pytest.raises(ValueError, match=r"no place for .*`TraceState\.trace`"):
        ol.convert_state(optax.lars(0.1).init(PARAMS), PARAMS, ol.momentum_sgd(0.1))


@pytest.mark.filterwarnings("error")
def test_a_schedule_that_cannot_know_the_step_gets_a_warning():
    state = optax.sgd(0.01, 0.9).init(PARAMS)
    ol.convert_state(state, PARAMS, ol.momentum_sgd(0.01))
    with pytest.warns(UserWarning, match=r"`MomentumSgdState\.count` starts its schedule at 0"):
        ol.convert_state(state, PARAMS, ol.momentum_sgd(RATE))


@pytest.mark.parametrize(
    ("wrap", "steps"),
    [(ol.with_master_weights, 6), (lambda x: ol.with_master_weights(optax.MultiSteps(x, 2)), 3)],
)
def test_a_wrapper_knows_the_step_where_the_optimizer_does_not(wrap, steps):
    old = run(wrap(optax.rmsprop(0.01)), PARAMS, GRADS[:6])
    assert optax.tree.get(convert(old, wrap(optax.rmsprop(RATE)))[1], "count") == steps


@pytest.mark.filterwarnings("error")
def test_each_injected_setting_that_the_state_overrules_is_named():
    inject = optax.inject_hyperparams(ol.adamw, hyperparam_dtype=F32)
    old = run(inject(1e-3), PARAMS, GRADS[:1])
    with pytest.warns(UserWarning) as caught:
        _, state = convert(old, inject(1e-5, weight_decay=0.5))
    first, second = sorted(str(x.message) for x in caught)
    assert "`learning_rate` at 0.001, though `tx` was given 1e-05" in first
    assert "optax.tree.set(state, weight_decay=" in second
    assert state.hyperparams["learning_rate"] == np.float32(1e-3)
    convert(old, inject(1e-3, master_weights="split"))
    assert convert(old, inject(RATE))[1].hyperparams_states["learning_rate"].count == 1


@pytest.mark.parametrize(
    ("options", "scale"),
    [
        ({"initial_scale": 128.0, "max_scale": 128.0, "growth_interval": None}, 128),
        ({"initial_scale": 128.0, "growth_interval": None}, 128),
        ({"initial_scale": 1.0, "max_scale": 1024.0}, 1024),
        ({"initial_scale": 2.0**20, "min_scale": 2.0**16}, 2**16),
    ],
)
@pytest.mark.filterwarnings("error")
def test_the_loss_scale_arrives_as_far_as_the_new_options_allow(options, scale):
    old = PARAMS, ol.with_loss_scaling(ol.lamb(0.1)).init(PARAMS)
    with pytest.warns(UserWarning, match=f"loss scale moves from 32768 to {scale},"):
        assert convert(old, ol.with_loss_scaling(ol.lamb(0.1), **options))[1].scale == scale
    assert convert(old, ol.with_loss_scaling(ol.lamb(0.1), initial_scale=4))[1].scale == 32768


@pytest.mark.parametrize("storage", ["float32", "split8"])
@pytest.mark.parametrize(("old", "new"), [(BF16, F16), (F16, BF16), (BF16, F32), (F16, F16)])
def test_param_dtype_carries_masters_and_moments_to_another_dtype(old, new, storage):
    tx = ol.adamw(1e-4, master_weights=storage)
    start = optax.tree.cast(PARAMS, old) | {"full": jnp.ones(2)}
    before = run(tx, start, [start] * 4)
    params, state = after = ol.convert_state(before[1], before[0], tx, param_dtype=new)
    assert types(params) == types(optax.tree.cast(PARAMS, new) | {"full": jnp.ones(2)})
    assert types(state) == types(tx.init(params))
    assert_close(masters(after), masters(before), MASTERS[storage].error)
    assert_same_bits(state.inner_state, before[1].inner_state)
    assert relative_distance(optax.tree.cast(before[0], new), masters(before), start) > 0.1


def test_param_dtype_leads_back_to_optax_in_float32(halfway):
    params, state = ol.convert_state(halfway[1], halfway[0], optax.lamb(RATE), param_dtype=F32)
    assert_same_bits((params, state[0]), (masters(halfway), halfway[1].inner_state[0]))


def test_mistakes_about_the_dtype_are_named(halfway):
    (params, state), tx = halfway, ol.lamb(RATE)
    wide = optax.tree.cast(params, F32)
    with pytest.raises(ValueError, match="use `param_dtype`"):
        ol.convert_state(state, wide, tx)
    with pytest.raises((TypeError, ValueError), match="`param_dtype`"):
        ol.convert_state(state, params, tx, param_dtype=jnp.int8)
    with pytest.raises(ValueError, match=r"'kernel' has a weight too large for float16"):
        ol.convert_state(state, optax.tree.scale(1e6, params), tx, param_dtype=F16)
    with pytest.warns(UserWarning, match="`params` has none"):
        ol.convert_state(tx.init(wide), wide, tx, param_dtype=BF16)
    state = optax.tree.set(optax.adam(0.1).init(params), nu=optax.tree.full_like(params, 1e6))
    with pytest.raises(ValueError, match=r"nu` of leaf 'kernel' is too large for float16"):
        ol.convert_state(state, params, optax.adam(0.1), param_dtype=F16)


def test_a_master_is_not_dropped_in_one_group():
    def groups(second):
        return optax.partition({"a": ol.adamw(0.1), "b": second}, {"a": "a", "b": "b"})

    params = dict.fromkeys("ab", jnp.ones(2, BF16))
    with pytest.raises(ValueError, match=r"no place for .*residual` of leaf 'b'"):
        ol.convert_state(groups(ol.adamw(0.1)).init(params), params, groups(optax.adamw(0.1)))


def test_caffe2s_mode_gains_a_master():
    params = optax.tree.cast(PARAMS, F16)
    old = run(ol.momentum_sgd(0.1, fp32_update=False, master_weights=None), params, [params])
    new = convert(old, ol.momentum_sgd(0.1))
    assert_close((masters(new), new[1].inner_state), old, 0)


@pytest.mark.parametrize(
    ("tx", "params", "message"),
    [
        (ol.momentum_sgd(0.1), PARAMS, r"no place for .*`ScaleByAdamState.mu` of leaf 'kernel'"),
        (ol.lamb(0.1), PARAMS | {"new": jnp.ones(2)}, r"lacks `ScaleByAdamState.mu` of leaf 'new'"),
        (ol.lamb(0.1), {"kernel": PARAMS["kernel"].T}, "'kernel'"),
        (optax.lamb(0.1), PARAMS, r"no place for .*residual` of leaf 'kernel'"),
        (ol.lamb, PARAMS, "`tx` must be the new optimizer"),
    ],
)
def test_a_state_that_does_not_fit_is_named_and_stays_usable(halfway, tx, params, message):
    before = jax.device_get(halfway)
    with pytest.raises((TypeError, ValueError), match=message):
        ol.convert_state(halfway[1], params, tx)
    assert_same_bits(halfway, before)


def test_a_loss_scale_is_never_dropped():
    state = ol.with_loss_scaling(ol.lamb(0.1)).init(PARAMS)
    with pytest.raises(ValueError, match=r"no place for .*`LossScaleState\.scale`"):
        ol.convert_state(state, PARAMS, ol.lamb(0.1))


def test_the_old_state_outlives_a_donation_of_the_new(halfway):
    old = jax.tree.map(jnp.copy, halfway)
    _, state = convert(old, ol.lamb(RATE, master_weights="split"))
    jax.jit(lambda x: x, donate_argnums=0)(state)
    assert_same_bits(old, halfway)


def test_it_needs_no_memory_beside_the_two_states(monkeypatch):
    params = {str(i): jnp.ones(2**14, BF16) for i in range(8)}
    tx, state = ol.lamb(0.1, master_weights="split", moment_dtype=BF16), ol.lamb(0.1).init(params)
    seen, place = [], ol._state.convert.placed_like

    def live():
        return sum(x.nbytes for x in jax.live_arrays() if x.size == 2**14)

    monkeypatch.setattr(
        ol._state.convert, "placed_like", lambda *x: seen.append(live()) or place(*x)
    )
    before, new = live(), ol.convert_state(state, params, tx)
    assert 0 < max(seen) - before <= sum(x.nbytes for x in jax.tree.leaves(new))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_shardings_and_host_memory_come_along(kind):
    if kind == AxisType.Explicit and not HOST_MEMORY_WORKS:
        pytest.skip("This jax cannot move such an array from the host.")
    mesh = jax.make_mesh((8,), ("x",), (kind,), devices=jax.devices("cpu"))
    params = jax.device_put(PARAMS, NamedSharding(mesh, jax.P()))
    on_host = NamedSharding(mesh, jax.P("x"), memory_kind="pinned_host")
    state = optax.lamb(0.1).init(params)
    state = jax.tree.map(lambda x: jax.device_put(x, on_host) if x.ndim else x, state)
    new, state = ol.convert_state(state, params, ol.lamb(0.1))
    assert [x.sharding for x in jax.tree.leaves(state) if x.size == 128] == [on_host] * 3
    assert new["kernel"].sharding == params["kernel"].sharding


def test_under_jit(halfway):
    tx = ol.lamb(RATE, master_weights="split", moment_dtype=BF16)
    assert_same_bits(jax.jit(lambda x: convert(x, tx))(halfway), convert(halfway, tx))


def test_an_nnx_optimizer():
    model, old = nnx_cases.build()
    nnx_cases.step(model, old)
    wanted = ol.master_params(old.opt_state, nnx.state(model))
    tx = ol.lamb(0.01, master_weights="split", moment_dtype="packed2")
    new = nnx.Optimizer(model, tx, wrt=nnx.Param)
    structure = jax.tree.structure(nnx.state(new))
    params, new.opt_state = ol.convert_state(old.opt_state, nnx.state(model), tx)
    nnx.update(model, params)
    assert jax.tree.structure(nnx.state(new)) == structure
    assert_same_bits(ol.master_params(new.opt_state, nnx.state(model)), wanted)
    nnx_cases.step(model, new)
    assert new.opt_state.rounding_step[...] == 2


def test_an_equinox_model():
    model = eqx.nn.MLP(2, 2, 2, 0, dtype=BF16, key=jax.random.key(0))
    params = eqx.filter(model, eqx.is_inexact_array)
    _, old = run(optax.lamb(0.1), params, [params])
    for given in (model, params):
        new, state = ol.convert_state(old, given, ol.lamb(0.1))
        assert eqx.tree_equal(new, given)
        assert_close(jax.tree.leaves(state.inner_state[0]), jax.tree.leaves(old[0]), 0)
        assert np.shape(state.residual.layers[0].weight) == (2, 2)


def with_jitted_init(tx):
    tx = tx._replace(init=jax.jit(tx.init))
    tx.init(jnp.ones(2, BF16))  # From now on, its trace is cached.
    return tx


def with_copied_state(tx):
    return tx._replace(init=lambda params: jax.tree.map(jnp.copy, tx.init(params)))


@pytest.mark.parametrize("wrap", [with_jitted_init, with_copied_state])
def test_a_wrapped_init_still_tells_its_fixed_loss_scale(wrap):
    params = jnp.ones(2, BF16)
    old = ol.with_loss_scaling(ol.adamw(0.1)).init(params)
    tx = wrap(ol.with_loss_scaling(ol.adamw(0.1), initial_scale=8, growth_interval=None))
    with pytest.warns(UserWarning, match="moves from 32768 to 8"):
        assert ol.loss_scale(ol.convert_state(old, params, tx)[1]) == 8


def test_a_jitted_init_still_tells_the_learning_rate_for_the_trace():
    params, sgd = jnp.ones(2, BF16), optax.sgd(0.25, 0.9)
    _, old = sgd.update(params, sgd.init(params))
    _, state = ol.convert_state(old, params, with_jitted_init(ol.momentum_sgd(0.25)))
    assert (state.inner_state.trace == 0.25).all()
