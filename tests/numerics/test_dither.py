"""The 16-bit parameters themselves follow a small move of their masters, by default."""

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
    tx = ol.with_master_weights(
        optax.identity(), storage=storage, **{} if dither else {"dither": False}
    )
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
    found, _ = repeat(factory(rate, master_weights=storage), params, grads, 4)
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
@pytest.mark.parametrize("shape", [(512, 512), (2, 2**17), (64, 64, 64), (3, 3, 128, 256)], ids=str)
def test_a_leaf_of_any_shape_follows(shape, dtype):
    (tx, add), params = adder("float32"), jnp.full(shape, 1.5, dtype)
    for share in (-0.5, -0.05, 0.05, 0.5):
        step = share * float(jnp.finfo(dtype).eps)
        moves = f64(add(params, tx.init(params), jnp.full(shape, step))) - 1.5
        assert moves.mean() == pytest.approx(step, rel=0.05)


def test_no_row_or_column_moves_as_one():
    """The errors along a row must cancel in a matrix product, as independent ones do."""
    (tx, add), params = adder("float32"), jnp.full((512, 512), 1.5, BF16)
    moved = f64(add(params, tx.init(params), jnp.full(params.shape, 2**-8))) > 1.5
    independent = np.random.default_rng(0).random(params.shape) < 0.5
    assert np.linalg.norm(moved - 0.5, 2) < 1.1 * np.linalg.norm(independent - 0.5, 2)


@each_dtype
def test_the_default_masters_are_those_of_float32_weights_bit_for_bit(dtype):
    params = random_tree(0, dtype, {"w": (2**14,)}, 0.02)
    steps = [random_tree(seed, F32, {"w": (2**14,)}, 2e-5) for seed in range(1, 41)]
    wanted, _ = run(optax.identity(), optax.tree.cast(params, F32), steps)
    found = run(adder("float32")[0], params, steps)
    assert_same_bits(masters(found), wanted)
    assert 0.2 < (found[0]["w"] != wanted["w"].astype(dtype)).mean() < 0.3


@each_dtype
@each_storage
def test_weights_may_be_loaded_before_or_after_init(storage, dtype):
    loaded = random_tree(0, dtype, {"w": (SIZE,)}, 0.02)["w"]
    step = abs(loaded.astype(F32)) * float(jnp.finfo(dtype).eps) / 20
    tx, add = adder(storage)
    wanted = add(loaded, tx.init(loaded), step)
    assert (f64(wanted) - f64(loaded)).sum() / f64(step).sum() == pytest.approx(1, abs=0.05)
    placeholders = [jnp.full_like(loaded, x) for x in (8.0, 0.0)]
    states = [tx.init(x) for x in (*placeholders, jax.ShapeDtypeStruct(loaded.shape, dtype))]
    states.append(ol.set_master_params(states[0], placeholders[0], loaded)[1])
    for state in states:
        assert_same_bits(add(loaded, state, jnp.zeros(SIZE)), loaded)
        assert (add(loaded, state, step) != wanted).mean() < 1e-4
    longest = tx.init(jnp.full_like(loaded, 2.0**-14))  # This float16 allows longer offsets.
    assert_same_bits(add(loaded, longest, jnp.zeros(SIZE)), loaded)


@each_dtype
@pytest.mark.parametrize("storage", ["float32", "split"])
def test_tied_copies_stay_tied_even_if_one_is_transposed(storage, dtype):
    def tied(seed, scale):
        x = random_tree(seed, dtype, {"x": (48, 64)}, scale)["x"]
        return {"embedding": x, "copy": x, "head": x.T}

    start, tx = tied(0, 0.02), ol.adamw(1e-5, master_weights=storage)
    params, _ = run(tx, start, [tied(seed, 1.0) for seed in range(1, 9)])
    assert (params["embedding"] != start["embedding"]).mean() > 0.1
    assert_same_bits([params["copy"], params["head"].T], [params["embedding"]] * 2)


@pytest.mark.parametrize("options", [{}, {"master_weights": "split8", "moment_dtype": "packed2"}])
def test_few_weights_change_in_a_step_at_a_small_rate(options):
    """People who send only the changed weights to a server rely on that."""
    shapes, tx = {"w": (256, 256)}, ol.adamw(1e-6, **options)
    grads = [random_tree(seed, BF16, shapes) for seed in range(1, 22)]
    before, state = run(tx, random_tree(0, BF16, shapes, 0.02), grads[:-1])
    after, _ = run(tx, before, grads[-1:], state)
    assert 0 < (after["w"] != before["w"]).mean() < 0.02


@each_storage
def test_the_format_is_that_without_dither_and_no_key_matters(storage):
    params = {"half": jnp.ones(8, BF16), "full": jnp.ones(8), "count": jnp.ones((), int)}
    plain, dithered = (ol.lamb(0.1, master_weights=storage, dither=x) for x in (False, True))
    assert jax.eval_shape(dithered.init, params) == jax.eval_shape(plain.init, params)
    assert not plain.init(params).residual["half"].any()
    other = ol.lamb(0.1, master_weights=storage, key=1)
    assert_same_bits(jax.jit(other.init)(params), dithered.init(params))


@pytest.mark.parametrize("first", [True, False])
def test_a_run_keeps_its_masters_when_dither_is_switched(first):
    params, steps = random_tree(0, BF16), [random_tree(seed, scale=1e-3) for seed in range(1, 5)]
    middle, state = run(adder("float32", first)[0], params, steps[:2])
    found = run(adder("float32", not first)[0], middle, steps[2:], state)
    assert_same_bits(masters(found), run(optax.identity(), optax.tree.cast(params, F32), steps)[0])


@each_storage
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_on_a_mesh_the_residuals_are_sharded_and_the_run_has_the_same_bits(storage, kind):
    tx, whole = adder(storage)[0], random_tree(0, BF16, {"w": (16, 8)})
    steps = [random_tree(1, F32, {"w": (16, 8)}, 1e-3)]
    mesh = jax.make_mesh((2, 4), ("x", "y"), (kind,) * 2, devices=jax.devices("cpu"))
    params, split_steps = jax.device_put((whole, steps), NamedSharding(mesh, jax.P("x", "y")))
    for init in (tx.init, jax.jit(tx.init)):
        residual = init(params).residual
        assert residual["w"].sharding == params["w"].sharding
        assert_same_bits(residual, tx.init(whole).residual)
    assert_same_bits(run(tx, params, split_steps), run(tx, whole, steps))


def test_under_nnx_and_injected_hyperparameters():
    inject = optax.inject_hyperparams(ol.adamw, hyperparam_dtype=F32)
    model, optimizer = nnx_cases.build(tx=inject(0.01, master_weights="split", dither=True))
    assert optimizer.opt_state.inner_state.residual["half"]["kernel"][...].any()
    before = nnx.clone(model)
    nnx_cases.step(model, optimizer)
    assert (model.half.kernel[...] != before.half.kernel[...]).any()


def test_an_optimizer_that_keeps_its_first_weights_does_not_take_the_dither_for_a_move():
    params = random_tree(0, BF16, {"w": (512,)})
    tx = ol.with_master_weights(optax.contrib.schedule_free_sgd(1e-3), storage="split")
    start = masters((params, tx.init(params)))
    assert (start["w"] != params["w"]).mean() > 0.99
    assert_same_bits(optax.tree.get(tx.init(params), "z"), start)


def test_both_halves_of_a_lookahead_get_one_dither():
    params = optax.LookaheadParams.init_synced(jnp.ones(512, BF16))
    tx = ol.with_master_weights(optax.lookahead(optax.sgd(0.1), 2, 0.5), storage="split")
    fast, slow = masters((params, tx.init(params)))
    assert_same_bits(fast, slow)
    assert (fast != 1).any()


def test_float32_weights_replace_a_random_start():
    weights, tx = random_tree(0), ol.lamb(0.1, master_weights="split")
    params = optax.tree.cast(weights, BF16)
    assert_same_bits(masters(ol.set_master_params(tx.init(params), params, weights)), weights)


@each_storage
@pytest.mark.parametrize("param_dtype", [None, F16])
def test_a_run_of_optaxs_gets_dither_when_it_is_converted(storage, param_dtype):
    (tx, add), params = adder(storage), jnp.full(SIZE, 1.5, BF16)
    params, state = ol.convert_state(optax.EmptyState(), params, tx, param_dtype=param_dtype)
    step = float(jnp.finfo(param_dtype or BF16).eps) / 20
    moves = f64(add(params, state, jnp.full(SIZE, step))) - 1.5
    assert moves.mean() == pytest.approx(step, rel=0.05)


def test_a_conversion_keeps_the_masters_or_else_the_dithered_model():
    start = jnp.full(SIZE, 1.5, BF16)
    params, state = run(adder("float32")[0], start, [jnp.full(SIZE, 2**-7 / 20)])
    split = ol.convert_state(state, params, adder("split")[0])
    assert_same_bits(masters(split), masters((params, state)))
    assert (params != start).any()
    assert_same_bits(ol.convert_state(state, params, adder("stochastic")[0])[0], params)


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(ol.lamb, 0.1, master_weights="stochastic"),
        functools.partial(ol.adamw, 0.1, master_weights=None),
        functools.partial(ol.momentum_sgd, 0.1, master_weights=None, fp32_update=False),
        functools.partial(ol.with_master_weights, optax.sgd(0.1), storage="stochastic"),
    ],
)
def test_it_has_no_effect_without_a_residual_but_must_be_a_bool(make):
    params = random_tree(0, F16)
    assert_same_bits(*(run(make(dither=x), params, [params]) for x in (False, True)))
    with pytest.raises(TypeError, match="`dither`"):
        make(dither="no")


@pytest.mark.filterwarnings("error")
def test_only_a_choice_that_the_wrapper_overrides_gets_a_warning():
    params = {"w": jnp.ones(2, BF16)}
    ol.with_master_weights(ol.adamw(0.1), dither=False).init(params)
    with pytest.warns(
        UserWarning, match="`dither=False` does nothing.*outer `with_master_weights`"
    ):
        ol.with_master_weights(ol.adamw(0.1, dither=False)).init(params)
