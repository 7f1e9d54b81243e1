"""Stacks that would give a wrong result are refused when they are traced, and sound ones run."""

import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from optax import contrib

import nnx_cases
import optax_lamb as ol
from helpers import BF16, F16, F32, masters, repeat, run, stepper
from optax_lamb._analysis import refusals

PARAMS = {"half": jnp.ones(4, BF16), "other": jnp.ones(4, BF16), "full": jnp.ones(4)}
OURS, HALVE = ol.adamw(1e-3), optax.scale(0.5)
LOSES = r"(?s)Leaf '.*' loses steps in .*with_master_weights\(optax.chain"
KEPT = np.array([True, False, True, True])


def only(*names):
    return {name: name in names for name in PARAMS}


def each_leaf(function):
    return optax.stateless_with_tree_map(lambda update, _: function(update))


def trace(tx, params=PARAMS):
    grads = params.fast if isinstance(params, optax.LookaheadParams) else params
    update = optax.with_extra_args_support(tx).update
    return jax.eval_shape(lambda: update(grads, tx.init(params), params, value=1.0))


def logged_norm():
    return optax.GradientTransformation(
        lambda _: jnp.zeros(()), lambda updates, *_: (updates, optax.tree.norm(updates))
    )


@dataclasses.dataclass
class Scale:
    factor: float

    def __call__(self, updates, state, params, **extra):
        return optax.tree.scale(extra.get("factor", self.factor), updates), state


CHANGING = {
    "scale": HALVE,
    "schedule": optax.scale_by_schedule(lambda step: 0.95**step),
    "ema": optax.ema(0.9),
    "a factor that starts at 1": contrib.reduce_on_plateau(),
    "a limit on the size": each_leaf(lambda x: jnp.where(abs(x) > 1, 0, x)),
    "a shift of the elements": each_leaf(lambda x: jnp.roll(x, 1)),
    "one element halved": each_leaf(lambda x: x.at[0].set(x[0] / 2)),
    "one minus a factor": each_leaf(lambda x: x * (1 - 0.5 * jnp.asarray(KEPT, x.dtype))),
    "an unhashable callable": optax.GradientTransformation(HALVE.init, Scale(0.1)),
    "keep_params_nonnegative": optax.keep_params_nonnegative(),
    "apply_every": optax.apply_every(4),
    "clipping": optax.clip_by_global_norm(1.0),
    "decay": optax.add_decayed_weights(0.1),
    "one leaf": optax.masked(HALVE, only("other")),
    "in a branch": optax.conditionally_transform(HALVE, lambda step: step > 3),
    "under jit": each_leaf(jax.jit(lambda x: 0.5 * x)),
    "a rate for each element": each_leaf(lambda x: x * jnp.array([1, 1, 0, 0.5], x.dtype)),
    "another optimizer": ol.momentum_sgd(0.1),
}
HARMLESS = {
    "identity": optax.identity(),
    "a scale of 1": optax.scale(1.0),
    "a frozen leaf": optax.masked(optax.set_to_zero(), only("other")),
    "frozen elements": each_leaf(lambda x: jnp.where(KEPT, x, 0)),
    "a pruning mask": each_leaf(lambda x: x * KEPT.astype(x.dtype)),
    "frozen for a while": optax.conditionally_mask(optax.identity(), lambda step: step > 3),
    "zero_nans": optax.zero_nans(),
    "nan_to_num": each_leaf(jnp.nan_to_num),
    "only finite elements": each_leaf(lambda x: jnp.where(jnp.isfinite(x), x, 0)),
    "a slice set to zero": each_leaf(lambda x: x.at[1:3].set(0)),
    "indices set to zero": each_leaf(lambda x: x.at[jnp.array([1, 3])].set(0)),
    "one minus a mask": each_leaf(lambda x: x * (1 - jnp.asarray(~KEPT, x.dtype))),
    "pruning to zero": optax.stateless_with_tree_map(lambda x, p: jnp.where(KEPT, x, -p)),
    "a log": logged_norm(),
    "a cast": each_leaf(lambda x: x.astype(F32)),
    "float32 leaves alone": optax.masked(HALVE, only("full")),
}
AROUND = {
    "nothing": lambda tx: tx,
    "chain": lambda tx: optax.chain(optax.clip(1.0), optax.chain(tx, optax.identity())),
    "partition": lambda tx: optax.partition({True: tx, False: HALVE}, only("half")),
    "MultiSteps": lambda tx: optax.MultiSteps(tx, 2),
    "apply_if_finite": lambda tx: optax.apply_if_finite(tx, 3),
    "loss scaling": ol.with_loss_scaling,
    "jit": lambda tx: tx._replace(update=jax.jit(lambda *x, **_: tx.update(*x))),
}


@pytest.mark.parametrize("name", CHANGING)
def test_a_follower_that_changes_updates_is_refused_only_on_bare_half_leaves(name):
    tx = optax.chain(OURS, CHANGING[name])
    with pytest.raises(ValueError, match=LOSES):
        trace(tx)
    trace(tx, optax.tree.cast(PARAMS, F32))
    trace(ol.with_master_weights(tx))


@pytest.mark.parametrize("name", HARMLESS)
def test_a_follower_that_only_freezes_or_logs_runs(name):
    params, _ = run(optax.chain(OURS, HARMLESS[name]), PARAMS, [PARAMS] * 12)
    assert params["half"][0] < 1
    ol.check_precision(optax.chain(OURS, HARMLESS[name]), PARAMS)


@pytest.mark.parametrize("name", AROUND)
def test_it_is_found_at_any_depth(name):
    wrap = AROUND[name]
    for tx in (optax.chain(wrap(OURS), optax.identity(), HALVE), wrap(optax.chain(OURS, HALVE))):
        with pytest.raises(ValueError, match=LOSES):
            trace(tx)


@pytest.mark.parametrize(
    "tx",
    [
        ol.lamb(0.1),
        ol.momentum_sgd(0.1, master_weights="stochastic"),
        ol.with_master_weights(optax.adam(0.1), storage="split8", update_dtype=F32),
        optax.flatten(OURS),
    ],
)
def test_each_optimizer_names_the_follower_even_in_an_eager_step(tx):
    params = jnp.ones(4, F16)
    for stack, message in [
        (optax.chain(optax.identity(), tx, HALVE), "transform 3 of 3 in `optax.chain`"),
        (optax.named_chain(("ours", tx), ("halve", HALVE)), "'halve' in `optax.named_chain`"),
    ]:
        with pytest.raises(ValueError, match=f"float16, because.* {message}"):
            stack.update(params, stack.init(params), params)


def test_under_nnx():
    with pytest.raises(ValueError, match="Leaf 'half/bias' loses steps"):
        nnx.jit(nnx_cases.step)(*nnx_cases.build(tx=optax.chain(OURS, HALVE)))


def test_the_remedy_gives_the_right_value():
    tx, one = ol.with_master_weights(optax.chain(OURS, HALVE)), jnp.ones(1, BF16)
    assert masters(repeat(tx, one, one, 200))[0] == pytest.approx(0.9, abs=1e-4)


def test_optimizers_in_a_row_may_share_out_the_leaves_and_each_is_tried_once():
    params = dict.fromkeys("abcdef", jnp.ones(2, BF16))
    tx = optax.chain(*(optax.masked(OURS, {k: k == name for k in params}) for name in params))
    with mock.patch.object(refusals, "_trace_follower", wraps=refusals._trace_follower) as spy:
        trace(tx, params)
    assert spy.call_count == 5


@pytest.mark.parametrize(
    ("name", "tx"),
    [
        ("schedule_free", contrib.schedule_free(OURS, 1e-3)),
        ("mechanize", contrib.mechanize(optax.chain(optax.clip(1.0), OURS))),
        ("lookahead", optax.lookahead(OURS, 5, 0.5)),
        ("optax.flatten", optax.flatten(OURS)),
    ],
)
def test_a_wrapper_that_loses_steps_is_refused(name, tx):
    params = optax.LookaheadParams.init_synced(PARAMS) if name == "lookahead" else PARAMS
    with pytest.raises(ValueError, match=f"(?s)because `{name}`.*Wrap the whole chain"):
        trace(tx, params)
    trace(tx, optax.tree.cast(params, F32))
    trace(ol.with_master_weights(tx), params)


def test_the_remedy_keeps_the_three_byte_mode():
    small = ol.adamw(1e-3, master_weights="split8", moment_dtype="packed2", dither=False)
    with pytest.raises(ValueError, match="move these options") as error:
        trace(optax.chain(small, HALVE))
    remedy = str(error.value).splitlines()[-1].strip().replace("...", "small, HALVE")
    names = {"optax": optax, "optax_lamb": ol, "small": small, "HALVE": HALVE}
    exec(remedy, names)
    state = names["tx"].init(jnp.ones(1000, BF16))
    assert sum(x.nbytes for x in jax.tree.leaves(state)) // 1000 == 3


@pytest.mark.parametrize("source", ["an extra argument", "an attribute"])
def test_a_factor_that_leaves_1_in_an_eager_run_is_refused_then(source):
    scale = Scale(1.0)
    update = scale if source == "an attribute" else lambda *args, **extra: scale(*args, **extra)
    tx = optax.chain(OURS, optax.GradientTransformationExtraArgs(HALVE.init, update))
    extra = {} if source == "an attribute" else {"factor": 1.0}
    _, state = tx.update(PARAMS, tx.init(PARAMS), PARAMS, **extra)
    scale.factor = 0.1
    with pytest.raises(ValueError, match=LOSES):
        tx.update(PARAMS, state, PARAMS, **dict.fromkeys(extra, 0.1))


def test_a_fault_in_the_check_is_no_pass():
    with (
        mock.patch.object(refusals.contents, "of_updates", side_effect=TypeError("A bug.")),
        pytest.raises(TypeError, match="A bug"),
    ):
        trace(optax.chain(OURS, optax.identity()))


def test_a_cached_trace_hides_from_the_refusal_but_not_from_check_precision():
    jitted = OURS._replace(update=jax.jit(lambda *x: OURS.update(*x)))
    jitted = optax.GradientTransformation(*jitted)
    trace(jitted)
    with pytest.raises(ValueError, match="loses steps"):
        ol.check_precision(optax.chain(jitted, HALVE), PARAMS)


def test_in_an_eager_run_a_logger_is_traced_once():
    seen = []
    tx = optax.chain(OURS, optax.stateless(lambda x, _: seen.append(x["half"]) or x))
    run(tx, PARAMS, [PARAMS] * 3, compiler=lambda step: step)
    assert [isinstance(x, jax.core.Tracer) for x in seen] == [True, False, False, False]


@pytest.mark.parametrize(
    "read", [float, np.asarray, "{:.2f}".format, lambda x: x.block_until_ready()]
)
def test_a_follower_that_cannot_be_traced_runs_and_is_tried_only_once(read):
    seen = []
    tx = optax.chain(OURS, each_leaf(lambda x: seen.append(read(x.astype(F32)[0])) or x))
    run(tx, PARAMS, [PARAMS] * 3, compiler=lambda step: step)
    assert len(seen) == (1 + 3) * len(PARAMS)


@pytest.mark.parametrize("around", ["nothing", "apply_if_finite"])
@pytest.mark.parametrize(
    "factor",
    [lambda norm: 0.1, lambda norm: 1.0, lambda norm: min(1, 1e-3 / (norm + 1e-9))],
    ids=["a tenth", "starting at 1", "a clip"],
)
def test_such_a_follower_is_refused_if_it_computes_on_the_updates(factor, around):
    follower = each_leaf(lambda x: x * factor(float(jnp.linalg.norm(x.astype(F32)))))
    tx = optax.chain(AROUND[around](OURS), follower)
    with pytest.raises(ValueError, match=LOSES):
        tx.update(PARAMS, tx.init(PARAMS), PARAMS)
    wrapped = ol.with_master_weights(tx)
    assert masters(run(wrapped, PARAMS, [PARAMS], compiler=lambda step: step))["half"][0] < 1


@pytest.mark.parametrize("variable", ["state", "new_state", "params", "extra_args"])
def test_an_optax_that_renames_a_variable_of_chain_gets_a_warning(variable):
    tx = optax.chain(OURS, HALVE)
    code = tx.update.__code__
    renamed = tuple("renamed" if x == variable else x for x in code.co_varnames)
    tx.update.__code__ = code.replace(co_varnames=renamed)
    with pytest.warns(UserWarning, match="`optax.chain` cannot be checked.*check_precision"):
        tx.update(PARAMS, tx.init(PARAMS), PARAMS)


def test_the_compiled_step_is_that_without_the_check():
    def program():
        tx = optax.chain(OURS, logged_norm())
        return jax.jit(stepper(tx)).lower(PARAMS, tx.init(PARAMS), PARAMS).as_text()

    with mock.patch("optax_lamb._analysis.refusals.refuse_lost_steps") as skipped:
        unchecked = program()
    assert skipped.called and program() == unchecked


@pytest.mark.parametrize("factory", [ol.lamb, ol.adamw])
def test_no_rate_is_refused_on_half_leaves(factory):
    for call in (factory(None).init, lambda x: factory(None).update(x, factory(0.1).init(x), x)):
        with pytest.raises(ValueError, match=r"(?s)rate=None.*'half'.*with_master_weights"):
            call(PARAMS)
    trace(ol.with_master_weights(optax.chain(factory(None), HALVE)))


def test_loss_scaling_inside_an_accumulator_is_refused():
    tx = optax.MultiSteps(ol.with_loss_scaling(OURS), 2)
    for call in (lambda: trace(tx), lambda: ol.loss_scale(tx.init(PARAMS))):
        with pytest.raises(ValueError, match=r"Use `with_loss_scaling\(optax.MultiSteps"):
            call()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("part", [ol.scale_by_adam, ol.scale_by_trust_ratio])
def test_a_bare_part_on_half_leaves_names_the_wrapper(part):
    tx = optax.chain(part(), optax.scale(-1e-5))
    with pytest.warns(UserWarning, match=f"(?s)`{part.__name__}`.*'half'.*with_master_weights"):
        trace(tx)
    trace(ol.with_master_weights(tx))


@pytest.mark.filterwarnings("error")
def test_so_does_loss_scaling_around_an_optimizer_of_optaxs():
    with pytest.warns(UserWarning, match="(?s)`with_loss_scaling`.*'half'.*with_master_weights"):
        trace(ol.with_loss_scaling(optax.sgd(0.1)))
    trace(ol.with_loss_scaling(ol.with_master_weights(optax.sgd(0.1))))


@pytest.mark.parametrize("storage", ["float32", "split8"])
def test_float32_weights_loaded_after_init_are_named(storage):
    tx, loaded = ol.adamw(0.1, master_weights=storage), optax.tree.cast(PARAMS, F32)
    with pytest.raises(ValueError, match=r"'half' is float32, but its dtype.*set_master_params"):
        tx.update(loaded, tx.init(PARAMS), loaded)


def over_shards(function, *arrays, shards=4):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:shards], "x")
    mapped = jax.shard_map(function, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    return jax.jit(mapped)(*arrays)


UNEVEN = np.float32([3, 3, 3, 30]).repeat(2)
# What sums over a leaf, and its results on the four shards: together, and each apart.
SUMMING = {
    "clip": (
        lambda x, **axes: ol.rescale_and_clip(max_norm=1.0, **axes).update(x, ())[0],
        [0.0697] * 3 + [0.697],
        [0.707] * 4,
    ),
    "lamb": (
        lambda x, **axes: (tx := ol.lamb(0.01, **axes)).update(x**0, tx.init(x), x)[0],
        [-0.152] * 4,
        [-0.03] * 3 + [-0.3],
    ),
    "trust ratio": (
        lambda x, **axes: (tx := ol.scale_by_trust_ratio(**axes)).update(x**0, tx.init(x), x)[0],
        [15.2] * 4,
        [3] * 3 + [30],
    ),
    "norms": (lambda x, **axes: x**0 * ol.tree_norms(x, **axes), [43.06] * 4, [4.24] * 3 + [42.4]),
    "loss scaling": (
        lambda x, **axes: (
            tx := ol.with_loss_scaling(optax.identity(), initial_scale=1, **axes)
        ).update(x / (x - 30), tx.init(x))[0],
        [0] * 4,
        [-1 / 9] * 3 + [0],
    ),
}


@pytest.mark.parametrize("name", SUMMING)
def test_shards_need_an_axis_name(name):
    function, together, apart = SUMMING[name]
    with pytest.raises(ValueError, match=r"`axis_name=\('x',\)`.*`axis_name=\(\)`"):
        over_shards(function, UNEVEN)
    for axes, wanted in (("x", together), ((), apart)):
        found = over_shards(lambda x, axes=axes: function(x, axis_name=axes), UNEVEN)
        np.testing.assert_allclose(found[::2], wanted, rtol=2e-3)
    np.testing.assert_allclose(over_shards(function, UNEVEN, shards=1)[::2], together, rtol=2e-3)


def test_data_parallel_steps_need_none():
    tx = optax.chain(ol.rescale_and_clip(max_norm=1.0), ol.lamb(0.01))

    def step(grads):
        params = jnp.ones(2)
        return tx.update(jax.lax.pmean(grads, "x"), tx.init(params), params)[0]

    np.testing.assert_allclose(over_shards(step, UNEVEN), -0.01, rtol=1e-5)
