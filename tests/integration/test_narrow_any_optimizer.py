"""Each optimizer of Optax's that the manual lists, with narrow moments, against its float32 run."""

import re
import warnings

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_lamb as ol
from helpers import (
    BF16,
    F32,
    assert_same_bits,
    masters,
    random_tree,
    relative_distance,
    repeat,
    run,
)
from manual import ROOT
from optax_cases import CONTRIB, EXTRA_ARGS, OPTAX, listed_optimizer

SHAPES = {"w": (16, 24)}
START, TARGET = (random_tree(seed, BF16, SHAPES) for seed in range(2))
# The fields of the optimizers whose moments are not all called `mu`, `nu` or `trace`.
FIELDS = {
    "adadelta": ("e_g", "e_x"),
    "adafactor": ("v", "v_row", "v_col"),
    "adagrad": ("sum_of_squares",),
    "adan": ("m", "v", "n", "g"),
    "amsgrad": ("mu", "nu", "nu_max"),
    "optimistic_gradient_descent": ("previous_gradient",),
    "rprop": ("step_sizes", "prev_updates"),
    "signum": ("ema",),
    "ademamix": ("m1", "m2", "nu"),
    "cocob": ("cumulative_gradients", "scale", "subgradients", "reward"),
    "dadapt_adamw": ("exp_avg", "exp_avg_sq", "grad_sum"),
    "madgrad": ("grad_sum_sq", "s"),
    "momo": ("exp_avg",),
    "momo_adam": ("exp_avg", "exp_avg_sq"),
    "prodigy": ("exp_avg", "exp_avg_sq", "grad_sum"),
    "simplified_ademamix": ("m", "n"),
}
WITHOUT_MOMENTS = {"fromage", "noisy_sgd", "polyak_sgd", "sign_sgd", "dog", "dowg"}
WITHOUT_MOMENTS |= {"schedule_free_sgd"}


def train(tx, params, has_feedback):
    """1,500 steps towards a target, with noise that differs by column and falls midway."""
    update = optax.with_extra_args_support(tx).update

    def step(carry, t):
        noise = jax.random.normal(jax.random.key(t), SHAPES["w"]) * jnp.linspace(0, 2, 24)
        weights = masters(carry) if has_feedback else START
        grad = (weights["w"].astype(F32) - TARGET["w"] + noise) * jnp.where(t < 500, 1, 0.3)
        updates, state = update({"w": grad}, carry[1], carry[0], **EXTRA_ARGS)
        return (optax.apply_updates(carry[0], updates), state), None

    return masters(jax.lax.scan(step, (params, tx.init(params)), jnp.arange(1500))[0])


def distance_from_float32(tx, narrowed, has_feedback=True):
    wanted = train(ol.with_master_weights(tx), optax.tree.cast(START, F32), has_feedback)
    return relative_distance(train(narrowed, START, has_feedback), wanted, START)


@pytest.mark.parametrize("name", sorted({*OPTAX, *CONTRIB} - WITHOUT_MOMENTS))
def test_it_follows_float32_with_every_moment_narrowed(name):
    tx, options = listed_optimizer(name), {"moments": FIELDS[name]} if name in FIELDS else {}
    narrowed = ol.with_master_weights(tx, moment_dtype=BF16, **options)
    assert BF16 in [x.dtype for x in jax.tree.leaves(jax.eval_shape(narrowed.init, START))]
    # Rprop's own float32 run does not settle here, so any rounding would send it elsewhere.
    assert distance_from_float32(tx, narrowed, has_feedback=name != "rprop") < 0.05


def test_moments_that_are_rounded_to_nearest_do_not():
    adam = optax.adam(2e-4)

    def update(grads, state, params, **_):
        updates, state = adam.update(grads, state, params)
        rounded = jax.tree.map(lambda x: jax.lax.reduce_precision(x, 8, 7) if x.ndim else x, state)
        return updates, rounded

    nearest = ol.with_master_weights(adam._replace(update=update))
    assert distance_from_float32(adam, nearest) > 0.05


@pytest.mark.parametrize("name", [*OPTAX, *CONTRIB])
def test_init_warns_just_if_the_default_fields_match_nothing(name):
    tx = ol.with_master_weights(listed_optimizer(name), moment_dtype=BF16)
    with warnings.catch_warnings(record=True, action="always") as caught:
        jax.eval_shape(tx.init, START)
    messages = [str(x.message) for x in caught if x.category is UserWarning]
    if name in WITHOUT_MOMENTS:
        assert [x.endswith("Leave it out.") for x in messages] == [True]
    elif "nu" in FIELDS.get(name, ["nu"]):
        assert not messages
    else:
        assert [x.endswith(f"it has {sorted(FIELDS[name])}.") for x in messages] == [True]


def test_lbfgs_has_no_moments_by_those_names():
    with pytest.warns(UserWarning, match="does nothing"):
        ol.with_master_weights(optax.lbfgs(), moment_dtype=BF16).init(START)


def test_centred_rmsprop_is_refused_but_for_its_momentum():
    for bias_correction in (True, False):
        tx = optax.rmsprop(2e-5, centered=True, momentum=0.9, bias_correction=bias_correction)
        with pytest.raises(ValueError, match=r"cannot narrow `ScaleByRStdDev\w+\.mu` of leaf 'w'"):
            ol.with_master_weights(tx, moment_dtype=BF16).init(START)
    narrowed = ol.with_master_weights(tx, moment_dtype=BF16, moments="trace")
    assert distance_from_float32(tx, narrowed) < 0.05


def test_the_manual_gives_the_bytes_that_the_states_take():
    text = (ROOT / "docs/precision.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (`optax\..*?) \|.*\| (\d+) \| (\d+) \|$", text, re.MULTILINE)
    params = {"w": jax.ShapeDtypeStruct((1000, 1000), BF16)}

    def size(tx):
        state = jax.tree.leaves(jax.eval_shape(tx.init, params))
        return round(sum(x.size * x.dtype.itemsize for x in state) / 1e6)

    names = [(x, row) for row in rows for x in re.findall(r"(\w+)`", row[0])]
    assert {"muon", "lion", "adamw"} <= {name for name, _ in names}
    for name, (_, default, small) in names:
        tx, options = listed_optimizer(name), {"moments": FIELDS[name]} if name in FIELDS else {}
        narrowed = ol.with_master_weights(tx, storage="split8", moment_dtype=BF16, **options)
        assert (size(ol.with_master_weights(tx)), size(narrowed)) == (int(default), int(small)), (
            name
        )


def test_sm3_keeps_its_sums_wide_and_its_step_right_in_a_long_run():
    params = jnp.zeros((16, 16))

    def last_steps(tx):
        def step(state, t):
            updates, state = tx.update(
                jax.random.normal(jax.random.key(t), (16, 16)), state, params
            )
            return state, optax.tree.norm(updates)

        return float(jax.lax.scan(step, tx.init(params), jnp.arange(20_000))[1][-1000:].mean())

    narrowed = ol.with_master_weights(optax.sm3(1.0), moment_dtype=BF16)
    assert last_steps(narrowed) == pytest.approx(last_steps(optax.sm3(1.0)), rel=0.01)


def test_a_saved_sm3_with_narrow_sums_converts():
    tx = ol.with_master_weights(optax.sm3(1.0), moment_dtype=BF16)
    params, state = run(tx, START, [TARGET])
    saved = optax.tree.set(state, mu=optax.tree.cast(optax.tree.get(state, "mu"), BF16))
    wanted = optax.tree.set(state, mu=optax.tree.cast(optax.tree.get(saved, "mu"), F32))
    assert_same_bits(ol.convert_state(saved, params, tx), (params, wanted))


def test_muon_turns_the_rounding_of_a_low_rank_moment_or_gradient_into_steps():
    """It raises small singular values some 500-fold. The part in the gradient's span is right."""
    rows = random_tree(0, shapes={"x": (8, 256), "y": (8, 256)})
    grad, muon, start = rows["x"].T @ rows["y"], optax.contrib.muon(1e-3), jnp.zeros((256, 256))
    wanted, _ = repeat(muon, start, grad, 20)
    narrow_moment, _ = repeat(ol.with_master_weights(muon, moment_dtype=BF16), start, grad, 20)
    narrow_gradient, _ = repeat(muon, start, grad.astype(BF16).astype(F32), 20)
    left, right = (jnp.linalg.pinv(x) @ x for x in rows.values())
    for found in (narrow_moment, narrow_gradient):
        assert relative_distance(found, wanted, start) > 0.1
        assert relative_distance(left @ found @ right, wanted, start) < 0.02
