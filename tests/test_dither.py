"""Starting masters at random, so that the 16-bit parameters themselves follow a small move."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding

import nnx_cases
import optax_lamb as ol
from codec_table import MASTERS
from helpers import BF16, F16, F32, assert_same_bits, masters, random_tree, repeat, run, stepper
from reference import f64

SIZE = 2**18  # One in twenty of these moves by a gap, so the mean move is known to 1%.
KEPT = tuple(option for option, row in MASTERS.items() if row.residual_bytes)
each_dtype = pytest.mark.parametrize("dtype", [BF16, F16])
each_storage = pytest.mark.parametrize("storage", KEPT)


@functools.cache
def adder(storage, dither=True, steps=1):
    """The optimizer that adds its gradient, and a function that takes so many steps with it."""
    tx = ol.with_master_weights(optax.identity(), storage=storage, dither=dither)
    step = stepper(tx)

    @jax.jit
    def add(params, state, grads):
        return jax.lax.fori_loop(0, steps, lambda _, x: step(*x, grads), (params, state))[0]

    return tx, add


def share_followed(storage, dither, values, directions, dtype):
    """For each value, the mean move of its copies over a move of a twentieth of the next gap."""
    values = np.asarray(values, dtype)
    gaps = f64(np.nextafter(values, np.asarray(np.inf * np.asarray(directions), dtype))) - f64(
        values
    )
    params = jnp.broadcast_to(values[:, None], (len(values), SIZE))
    steps = jnp.broadcast_to(np.float32(gaps / 20 / 4)[:, None], params.shape)
    tx, add = adder(storage, dither, steps=4)
    return (f64(add(params, tx.init(params), steps)) - f64(params)).mean(axis=1) / (gaps / 20)


@each_dtype
@each_storage
def test_parameters_follow_a_twentieth_of_a_gap_only_with_dither(storage, dtype):
    # Powers of two and their neighbours, and float16's smallest normal value and a subnormal one.
    eps = float(jnp.finfo(dtype).eps)
    values = [0.3, -0.3, 1, -0.25, 1 + eps, 1 - eps / 2, 2.0**-14, -(2.0**-20)]
    cases = values * 2, [1] * len(values) + [-1] * len(values), dtype
    np.testing.assert_allclose(share_followed(storage, True, *cases), 1, atol=0.05)
    assert not share_followed(storage, False, *cases).any()


@each_dtype
@each_storage
@pytest.mark.parametrize("factory", [ol.lamb, ol.adamw, ol.momentum_sgd])
def test_each_optimizer_moves_the_model_as_in_float32(factory, storage, dtype):
    params = jnp.tile(jnp.array([1, -1, 1.5, 1.25], dtype), SIZE // 4)
    grads, rate = jnp.ones_like(params), float(jnp.finfo(dtype).eps) / 20 / 4
    wanted, _ = repeat(factory(rate), params.astype(F32), grads, 4)
    found, _ = repeat(factory(rate, master_weights=storage, dither=True), params, grads, 4)
    moves = [(f64(x) - f64(params)).mean() for x in (found, wanted)]
    assert moves[0] == pytest.approx(moves[1], rel=0.05)


@each_dtype
@each_storage
def test_a_zero_step_changes_no_value_at_all(storage, dtype, arrangement):
    values = np.arange(2**16, dtype=np.uint16).view(dtype)
    size = abs(values.astype(np.float32))  # XLA itself flushes bf16's subnormals, and changes NaNs.
    params = jnp.tile(values[(size == 0) | (size >= np.finfo(np.float32).tiny)], 16)
    tx, add = adder(storage)
    np.testing.assert_array_equal(
        f64(add(params, tx.init(params), jnp.zeros(params.shape))), f64(params)
    )


@each_dtype
def test_a_draw_that_lands_on_a_tie_changes_no_parameter(dtype):
    params = jnp.full(2**21, 1 + float(jnp.finfo(dtype).eps), dtype)  # Ties round away from it.
    split = adder("split")[0].init(params).residual
    assert (split == -(2 ** (22 - jnp.finfo(dtype).nmant))).any()
    tx, add = adder("float32")
    assert_same_bits(add(params, tx.init(params), jnp.zeros(params.shape)), params)


@each_dtype
@each_storage
def test_weights_loaded_after_init_are_kept_and_integer_residuals_still_dither(storage, dtype):
    loaded = random_tree(0, dtype, {"w": (SIZE,)}, 0.02)["w"]
    tx, add = adder(storage)
    for placeholder in (8.0, 2.0**-14, 0.0):
        state = tx.init(jnp.full_like(loaded, placeholder))
        assert_same_bits(add(loaded, state, jnp.zeros(SIZE)), loaded)
    step = abs(loaded.astype(F32)) * float(jnp.finfo(dtype).eps) / 20
    share = (f64(add(loaded, state, step)) - f64(loaded)).sum() / f64(step).sum()
    assert share == pytest.approx(0 if storage == "float32" else 1, abs=0.05)


@each_storage
def test_the_format_and_the_compiled_step_are_those_without_dither(storage):
    params = {"half": jnp.ones(8, BF16), "full": jnp.ones(8), "count": jnp.ones((), int)}
    plain, dithered = (ol.lamb(0.1, master_weights=storage, dither=x) for x in (False, True))
    assert jax.eval_shape(dithered.init, params) == jax.eval_shape(plain.init, params)
    assert not plain.init(params).residual["half"].any()
    programs = (jax.jit(x.update).lower(params, x.init(params), params) for x in (plain, dithered))
    assert len({program.as_text() for program in programs}) == 1


def test_draws_depend_on_the_key_and_the_leaf_and_not_on_jit():
    params = dict.fromkeys("ab", jnp.ones(4096, BF16))
    tx, other = (ol.adamw(0.1, master_weights="split8", dither=True, key=key) for key in (0, 1))
    assert_same_bits(jax.jit(tx.init)(params), tx.init(params))
    draws = [*tx.init(params).residual.values(), other.init(params).residual["a"]]
    assert abs(np.corrcoef(draws) - np.eye(3)).max() < 0.06


@each_storage
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_on_a_mesh_the_residuals_are_sharded_and_have_the_same_bits(storage, kind):
    tx = ol.adamw(0.1, master_weights=storage, dither=True)
    whole = random_tree(0, BF16, {"w": (16, 8)})
    mesh = jax.make_mesh((2, 4), ("x", "y"), (kind,) * 2, devices=jax.devices("cpu"))
    params = jax.device_put(whole, NamedSharding(mesh, jax.P("x", "y")))
    for init in (tx.init, jax.jit(tx.init)):
        residual = init(params).residual
        assert residual["w"].sharding == params["w"].sharding
        assert_same_bits(residual, tx.init(whole).residual)


def test_under_nnx_and_injected_hyperparameters():
    inject = optax.inject_hyperparams(ol.adamw, hyperparam_dtype=F32)
    model, optimizer = nnx_cases.build(tx=inject(0.01, dither=True))
    assert optimizer.opt_state.inner_state.residual["half"]["kernel"][...].any()
    before = nnx.clone(model)
    nnx_cases.step(model, optimizer)
    assert (model.half.kernel[...] != before.half.kernel[...]).any()


def test_an_optimizer_that_keeps_its_first_weights_does_not_take_the_dither_for_a_move():
    params = random_tree(0, BF16, {"w": (512,)})
    tx = ol.with_master_weights(optax.contrib.schedule_free_sgd(1e-3), dither=True)
    start = masters((params, tx.init(params)))
    assert (start["w"] != params["w"]).mean() > 0.99
    assert_same_bits(optax.tree.get(tx.init(params), "z"), start)


def test_both_halves_of_a_lookahead_get_one_dither():
    params = optax.LookaheadParams.init_synced(jnp.ones(512, BF16))
    tx = ol.with_master_weights(optax.lookahead(optax.sgd(0.1), 2, 0.5), dither=True)
    fast, slow = masters((params, tx.init(params)))
    assert_same_bits(fast, slow)
    assert (fast != 1).any()


def test_set_master_params_replaces_it():
    weights, tx = random_tree(0), ol.lamb(0.1, dither=True)
    params = optax.tree.cast(weights, BF16)
    assert_same_bits(masters(ol.set_master_params(tx.init(params), params, weights)), weights)


def test_a_conversion_dithers_new_masters_and_keeps_old_ones():
    params, tx = random_tree(0, BF16), ol.adamw(1e-3, dither=True)
    _, state = ol.convert_state(optax.adamw(1e-3).init(params), params, tx)
    assert_same_bits(state.residual, tx.init(params).residual)
    params, state = run(ol.adamw(1e-3), params, [params])
    assert_same_bits(masters(ol.convert_state(state, params, tx)), masters((params, state)))


@pytest.mark.parametrize(
    "make",
    [
        lambda: ol.lamb(0.1, master_weights="stochastic", dither=True),
        lambda: ol.adamw(0.1, master_weights=None, dither=True),
        lambda: ol.momentum_sgd(0.1, master_weights=None, fp32_update=False, dither=True),
        lambda: ol.with_master_weights(optax.sgd(0.1), storage="stochastic", dither=True),
        lambda: ol.lamb(0.1, dither="no"),
    ],
)
def test_it_is_refused_without_a_residual_and_must_be_a_bool(make):
    with pytest.raises((ValueError, TypeError), match="`dither`"):
        make()


@pytest.mark.filterwarnings("error")
def test_a_dither_that_can_do_nothing_gets_a_warning():
    shapes = {"w": jax.ShapeDtypeStruct((512,), BF16)}
    assert ol.adamw(0.1, master_weights="split8", dither=True).init(shapes).residual["w"].any()
    jax.eval_shape(ol.adamw(0.1, dither=True).init, shapes)
    with pytest.warns(UserWarning, match="`dither` does nothing for leaf 'w'.*only its shape"):
        ol.with_master_weights(optax.adam(0.1), dither=True).init(shapes)
    inner, params = ol.adamw(0.1, dither=True), {"w": jnp.ones(2, BF16)}
    with pytest.warns(UserWarning, match="`dither=True` does nothing.*outer `with_master_weights`"):
        ol.with_master_weights(inner).init(params)
