"""Whatever an optimizer of Optax's had learned arrives, or the call names what cannot."""

import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
import pytest
from optax import contrib

import optax_lamb as ol
from helpers import (
    BF16,
    F32,
    IS_OLDEST_OPTAX,
    assert_same_bits,
    gradients,
    masters,
    random_tree,
    run,
)
from helpers import relative_distance as distance
from optax_cases import CONTRIB, EITHER_WAY, EXTRA_ARGS, LOSING, OPTAX, OPTAX_OPTIONS, TO_WRAP

SHAPES = {"w": (4, 6), "b": (6,)}
PARAMS, GRADS = random_tree(0, F32, SHAPES), gradients(10, F32, SHAPES)
OPTIONS = OPTAX_OPTIONS | {"lbfgs": {"linesearch": None}}
OPTIONS |= {name: {"estim_lr0": 1.0} for name in ("dadapt_adamw", "prodigy")}
WITHOUT_MOMENTS = {"fromage", "noisy_sgd", "polyak_sgd", "sign_sgd"}
WITHOUT_A_COUNT = {
    *["adadelta", "adagrad", "cocob", "dog", "dowg", "fromage", "lars", "rprop", "sgd", "sm3"],
    *["optimistic_gradient_descent", "polyak_sgd", "rmsprop", "schedule_free_sgd"],
    *["sign_sgd", "signum"],
}


def optimizer(name):
    if not hasattr(module := contrib if name in CONTRIB else optax, name):
        pytest.skip("This Optax lacks it.")
    return getattr(module, name)(1.0 if name == "lbfgs" else 0.01, **OPTIONS.get(name, {}))


def stepper(tx, extra_args=EXTRA_ARGS):
    update = optax.with_extra_args_support(tx).update

    @jax.jit
    def step(params, state, grads, factor=1.0):
        updates, state = update(grads, state, params, **extra_args)
        return optax.apply_updates(params, optax.tree.scale(factor, updates)), state

    return step


@pytest.mark.parametrize("name", [*OPTAX, "lbfgs", *CONTRIB])
def test_it_goes_on_in_a_wrapped_twin_with_a_schedule(name):
    old = optimizer(name)
    twin = ol.with_master_weights(optax.chain(old, optax.scale_by_schedule(lambda t: 0.8**t)))
    old_step, new_step, wanted = stepper(old), stepper(twin), (PARAMS, old.init(PARAMS))
    for grads in GRADS[:7]:
        wanted = old_step(*wanted, grads, 1.0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        found = start, _ = ol.convert_state(wanted[1], wanted[0], twin)
    restarts = any("starts its schedule at 0" in str(x.message) for x in caught)
    assert restarts == (name in WITHOUT_A_COUNT)
    afresh = start, twin.init(start)
    for t, grads in enumerate(GRADS[7:], 0 if restarts else 7):
        wanted = old_step(*wanted, grads, 0.8**t)
        found, afresh = new_step(*found, grads), new_step(*afresh, grads)
    assert distance(found[0], wanted[0], start) < 1e-3
    if jax.tree.leaves(wanted[1]):
        assert distance(afresh[0], wanted[0], start) > 0.01


@pytest.mark.parametrize("name", sorted({*OPTAX, "lbfgs", *CONTRIB} - WITHOUT_MOMENTS))
def test_its_moments_are_neither_dropped_nor_made_up(name):
    tx, plain = ol.with_master_weights(optimizer(name)), ol.with_master_weights(optax.sgd(0.01))
    with pytest.raises(ValueError, match=r"no place for the state's `\w+\.\w+`"):
        ol.convert_state(jax.eval_shape(tx.init, PARAMS), PARAMS, plain)
    if name not in ("schedule_free_sgd", "signum"):  # Made of wrappers that may join at any step.
        with pytest.raises(ValueError, match=r"state lacks `\w+\.\w+` of leaf"):
            ol.convert_state(plain.init(PARAMS), PARAMS, tx)


@pytest.mark.parametrize("name", [*LOSING, *TO_WRAP, *EITHER_WAY])
def test_every_array_of_a_wrapper_arrives_in_another_storage(name):
    inner, params = (LOSING | TO_WRAP | EITHER_WAY)[name], {"w": PARAMS["w"].astype(BF16)}
    params = optax.LookaheadParams.init_synced(params) if name == "lookahead" else params
    old, new = (ol.with_master_weights(inner, storage=x) for x in ("split", "float32"))
    leaves, treedef = jax.tree.flatten(old.init(params))
    leaves = map(jnp.array, leaves)  # All change but the hashes of the leaves' names.
    state = treedef.unflatten(
        [x if x.dtype == "uint32" else (x + 3).astype(x.dtype) for x in leaves]
    )
    with warnings.catch_warnings(action="ignore"):  # The settings have changed too.
        found = ol.convert_state(state, params, new)
    assert_same_bits(masters(found), masters((params, state)))
    assert_same_bits(*(optax.tree.set(x.inner_state, ratios=None) for x in (found[1], state)))


def test_a_new_wrapper_starts_afresh_from_the_masters():
    def stack(wrap):
        return ol.with_master_weights(wrap(optax.adam(1e-3, b1=0.0)), dither=True)

    half = optax.tree.cast(PARAMS, BF16)
    params, state = old = run(stack(lambda tx: tx), half, GRADS[:3])

    def converted(wrap):
        return ol.convert_state(state, params, stack(wrap))[1].inner_state

    assert_same_bits(converted(lambda tx: contrib.schedule_free(tx, 1e-3)).z, masters(old))
    later = optax.ema(0.9), contrib.reduce_on_plateau(), optax.apply_every(2), optax.zero_nans()
    adam, *others = converted(lambda tx: optax.chain(tx, *later))
    assert [adam[0].count, *(x.count for x in others[:3])] == [3, 0, 0, 0]
    assert converted(lambda tx: contrib.sam(tx, optax.sgd(0.1))).opt_state[0].count == 3


@pytest.mark.skipif(IS_OLDEST_OPTAX, reason="Its DoG makes the copy on the first step.")
def test_a_copy_of_the_weights_does_not_take_a_new_dither_for_a_move():
    half, dog = optax.tree.cast(PARAMS, BF16), contrib.dog()
    found = ol.convert_state(dog.init(half), half, ol.with_master_weights(dog, dither=True))
    assert_same_bits(optax.tree.get(found[1], "init_params"), masters(found))


def test_an_optimizer_cannot_be_split_into_groups_that_would_each_need_its_estimates():
    prodigy = contrib.prodigy()
    groups = optax.partition({"w": prodigy, "b": prodigy}, {"w": "w", "b": "b"})
    with pytest.raises(ValueError, match=r"lacks `ProdigyState\.estim_lr`"):
        ol.convert_state(prodigy.init(PARAMS), PARAMS, groups)


class UsersState(NamedTuple):
    count: jax.Array
    average: object


def test_an_unknown_part_starts_afresh_only_if_it_keeps_no_buffer():
    def with_part(average):
        init = lambda params: UsersState(jnp.zeros((), int), average(params))  # noqa: E731
        return optax.chain(optax.adam(0.1), optax.GradientTransformation(init, None))

    params, state = run(optax.adam(0.1), PARAMS, GRADS[:2])
    assert ol.convert_state(state, params, with_part(optax.tree.norm))[1][1].count == 0
    assert ol.convert_state(state, params, with_part(lambda _: None))[1][1].count == 2
    with pytest.raises(ValueError, match=r"lacks `UsersState\.average` of leaf 'b'"):
        ol.convert_state(state, params, with_part(optax.tree.zeros_like))
