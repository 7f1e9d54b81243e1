import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_lamb as ol
from helpers import (
    F16,
    F32,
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

RATE = optax.linear_schedule(0.1, 0.01, 5)
INNERS = {name: factory(RATE) for name, factory in OPTIMIZERS.items() if name != "scaled"} | {
    "clipped": optax.chain(ol.rescale_and_clip(max_norm=1.0), ol.lamb(RATE)),
    "accumulated": optax.MultiSteps(ol.lamb(RATE), 2),
    "plain optax": optax.sgd(RATE, 0.9),
}
without_masters = pytest.mark.filterwarnings("ignore:`with_loss_scaling` keeps no master")


def spoiled(grads, value=jnp.inf):
    return grads | {"twin": grads["twin"].at[2, 3].set(value)}


@pytest.mark.parametrize("name", INNERS)
@without_masters
def test_a_skipped_step_changes_no_bit(name):
    dtype, tx = dtype_for(name), ol.with_loss_scaling(INNERS[name], initial_scale=8.0)
    step, grads = jax.jit(stepper(tx)), gradients(3, dtype)
    params, state = run(tx, random_tree(0, dtype), grads, compiler=lambda _: step)
    after, skipped = run(
        tx, params, [spoiled(grads[0], x) for x in (jnp.inf, jnp.nan)], state, lambda _: step
    )
    assert_same_bits((after, skipped.inner_state), (params, state.inner_state))
    assert (skipped.total_skipped, skipped.consecutive_skipped, skipped.scale) == (2, 2, 2)
    _, resumed = step(after, skipped, grads[0])
    assert (resumed.total_skipped, resumed.consecutive_skipped) == (2, 0)


@pytest.mark.parametrize("dtype", [F32, F16])
def test_a_skipped_step_keeps_the_sign_of_zero(dtype):
    params = jnp.array([0.0, -0.0], dtype)
    assert_same_bits(run(ol.with_loss_scaling(ol.lamb(0.1)), params, [params + jnp.inf])[0], params)


def test_the_scale_grows_and_backs_off_within_its_bounds():
    tx = ol.with_loss_scaling(
        optax.sgd(0.1),
        initial_scale=4,
        growth_interval=2,
        growth_factor=3,
        backoff_factor=0.25,
        min_scale=2,
        max_scale=20,
    )
    state, scales = tx.init(jnp.ones(1)), []
    for grad in [1, 1, 1, np.inf, 1, 1, 1, 1, *[np.nan] * 4]:
        _, state = tx.update(jnp.float32([grad]), state)
        scales.append(float(ol.loss_scale(state)))
    assert scales == [4, 12, 12, 3, 3, 9, 9, 20, 5, 2, 2, 2]


def test_with_hysteresis_every_bad_step_is_skipped_but_a_lone_one_keeps_the_scale():
    tx = ol.with_loss_scaling(optax.sgd(1.0), initial_scale=16, hysteresis=3)
    state, scales = tx.init(jnp.ones(1)), []
    for grad in [np.inf, np.inf, 16, *[np.nan] * 4, 2, np.inf]:
        updates, state = tx.update(jnp.float32([grad]), state)
        assert updates == (-1 if np.isfinite(grad) else 0)
        scales.append(float(state.scale))
    assert scales == [16, 16, 16, 8, 8, 4, 2, 2, 1]
    with pytest.raises(ValueError, match="`hysteresis`"):
        ol.with_loss_scaling(optax.sgd(1.0), hysteresis=0)


def scales_after(overflows, **options):
    """The scale and `finite_steps` after each of these steps, from a scale of 1."""
    tx = ol.with_loss_scaling(
        optax.identity(), initial_scale=1, min_scale=2.0**-100, max_scale=2.0**100, **options
    )

    def step(state, overflow):
        _, state = tx.update(jnp.where(overflow, jnp.inf, jnp.ones(1)), state)
        return state, (state.scale, state.finite_steps)

    return jax.lax.scan(step, tx.init(jnp.ones(1)), np.array(overflows, bool))[1]


@pytest.mark.parametrize("hysteresis", [1, 2])
def test_up_to_a_hysteresis_of_two_the_scale_is_that_of_deepspeed_and_megatron(hysteresis):
    overflows = np.random.default_rng(0).random(400) < 0.15
    scale, clean, forgiven, wanted = 1.0, 0, 0, []
    for overflow in overflows:
        clean = 0 if overflow else clean + 1
        if overflow and forgiven < hysteresis - 1:
            forgiven += 1
        elif overflow:
            scale /= 2
        elif clean % 5 == 0:
            scale, forgiven = scale * 2, 0
        wanted.append(scale)
    assert scales_after(overflows, growth_interval=5, hysteresis=hysteresis)[0].tolist() == wanted


@pytest.mark.parametrize("hysteresis", [2, 3])
def test_a_lone_overflow_keeps_the_scale_but_puts_off_its_growth(hysteresis):
    scales, finite = scales_after(
        [0, 0, 1, 0, 0, 0, 0, 1, 0], growth_interval=3, hysteresis=hysteresis
    )
    assert scales.tolist() == [1, 1, 1, 1, 1, 2, 2, 2, 2]
    assert finite.tolist() == [1, 2, 0, 1, 2, 3, 4, 0, 1]


@pytest.mark.parametrize("hysteresis", [2, 3, 4])
@pytest.mark.parametrize("pattern", [[1, 8], [1, 8, 8], [1] * 49 + [8]], ids=len)
@without_masters
def test_overflows_that_keep_coming_bring_the_scale_down(pattern, hysteresis):
    tx = ol.with_loss_scaling(optax.identity(), hysteresis=hysteresis)

    def step(state, grad):
        return tx.update((grad * ol.loss_scale(state)).astype(F16)[None], state)[1], None

    state, _ = jax.lax.scan(step, tx.init(jnp.ones(1, F16)), np.resize(pattern, 1000))
    assert state.scale == 2**12 and state.total_skipped < 10


def test_a_fixed_scale_still_skips():
    tx = ol.with_loss_scaling(optax.sgd(1.0), initial_scale=4, growth_interval=None)
    after, state = run(tx, jnp.ones(1), [jnp.float32([x]) for x in (1, np.inf, 1)])
    assert (after[0], state.scale, state.total_skipped) == (0.5, 4, 1)


@without_masters
def test_gradients_are_widened_before_they_are_unscaled():
    tx, grad = ol.with_loss_scaling(optax.identity(), initial_scale=2.0**16), jnp.float16([2**-10])
    assert tx.update(grad, tx.init(grad))[0][0] == 2.0**-26


def test_a_huge_finite_gradient_is_not_skipped():
    tx, grad = ol.with_loss_scaling(optax.identity(), initial_scale=1), jnp.full(4, 3e38)
    assert tx.update(grad, tx.init(grad))[1].total_skipped == 0


def test_a_gradient_that_overflows_when_unscaled_is_skipped(arrangement):
    tx = ol.with_loss_scaling(optax.identity(), initial_scale=0.25, min_scale=0.25)
    grads = [np.ones(4, np.float32), np.ones((130, 128), np.float32)]
    grads[1][77, 5] = 3e38
    assert jax.jit(tx.update)(grads, tx.init(grads))[1].total_skipped == 1


def test_clipping_and_accumulation_see_only_good_unscaled_gradients():
    inner = optax.MultiSteps(optax.chain(ol.rescale_and_clip(max_norm=6.0), ol.lamb(RATE)), 2)
    params, grads = random_tree(0, F16), gradients(4, F16)
    scaled = [optax.tree.scale(scale, g) for scale, g in zip((64, 32, 32, 32), grads, strict=True)]
    scaled.insert(1, spoiled(grads[0]))
    found = run(ol.with_loss_scaling(inner, initial_scale=64), params, scaled)
    wanted = run(inner, params, optax.tree.cast(grads, F32))
    assert optax.tree.get(found[1], "count") == 2
    assert_close(masters(found), masters(wanted))
    assert_close(optax.tree.get(found[1], "nu"), optax.tree.get(wanted[1], "nu"))


@pytest.mark.parametrize(
    "inner",
    [
        ol.with_master_weights(optax.lbfgs()),
        optax.chain(ol.momentum_sgd(1.0), optax.scale_by_backtracking_linesearch(5)),
    ],
    ids=["lbfgs", "backtracking"],
)
def test_a_line_search_gets_only_the_users_arguments(inner):
    def loss(params):
        return jnp.sum(params**2)

    def first_update(tx, scale):
        extra = {"value": loss(params), "grad": 2 * params, "value_fn": loss}
        return jax.jit(lambda: tx.update(scale * 2 * params, tx.init(params), params, **extra)[0])()

    params = jnp.array([1.0, -2.0])
    found = first_update(ol.with_loss_scaling(inner, initial_scale=4), 4)
    assert_close(found, first_update(inner, 1))
    assert loss(params + found) < loss(params)


def test_no_tracer_outlives_a_conditional_within():
    tx, one = (
        ol.with_loss_scaling(optax.apply_if_finite(ol.lamb(0.5), 3), initial_scale=1),
        jnp.ones(2),
    )
    with jax.checking_leaks():
        assert_close(run(tx, one, [one])[0], one / 2)


def test_an_inner_optimizer_with_a_jit_of_its_own_skips_the_right_steps():
    lamb, one = ol.lamb(0.5), jnp.ones(2, F16)
    tx = ol.with_loss_scaling(lamb._replace(update=jax.jit(lamb.update)), initial_scale=1)
    for compiler in (lambda f: f, jax.jit):
        result = run(tx, one, [one * jnp.inf, one, one * jnp.inf], compiler=compiler)
        assert_close(masters(result), np.full(2, 0.5))


def test_on_a_skipped_step_the_inner_optimizer_still_sees_the_weights():
    seen = []
    log = optax.stateless(lambda grads, weights: jax.debug.callback(seen.append, weights) or grads)
    params = jnp.full(2, 3, F16)
    run(ol.with_loss_scaling(ol.with_master_weights(log)), params, [params * jnp.inf])
    assert np.array_equal(seen, [[3, 3]])
