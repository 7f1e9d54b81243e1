"""The manual's table of Optax's wrappers and of `optax.contrib`."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest
from optax import contrib

import optax_lamb as ol
from helpers import BF16, F32, masters, random_tree, relative_distance
from manual import ROOT
from optax_cases import (
    CONTRIB,
    EITHER_WAY,
    EXTRA_ARGS,
    LOSING,
    OPTAX,
    RATE,
    TO_WRAP,
    listed_optimizer,
)

PARAMS, GRADS = (jax.tree.map(abs, random_tree(i, BF16, {"w": (4, 6)})) for i in range(2))


def train(tx, params, extra_args):
    update = optax.with_extra_args_support(tx).update
    grads = optax.tree.cast(GRADS, jax.tree.leaves(params)[0].dtype)

    def step(carry, _):
        updates, state = update(grads, carry[1], carry[0], **extra_args)
        return (optax.apply_updates(carry[0], updates), state), None

    return masters(jax.lax.scan(step, (params, tx.init(params)), length=40)[0])


def errors(tx, start, *others, extra_args=EXTRA_ARGS):
    """How far the wrapped `tx`, and then each of the others, ends from the float32 run."""

    @jax.jit
    def ends(params):
        runs = [train(x, params, extra_args) for x in (ol.with_master_weights(tx), *others)]
        return train(tx, optax.tree.cast(params, F32), extra_args), runs

    wanted, found = ends(start)
    assert relative_distance(optax.tree.cast(wanted, BF16), wanted, start) > 0.005  # The control.
    return [relative_distance(x, wanted, start) for x in found]


@pytest.mark.parametrize("name", LOSING)
def test_a_losing_stack_is_flagged_and_follows_float32_once_wrapped(name):
    assert errors(LOSING[name], PARAMS)[0] < 1e-4
    with pytest.raises(ValueError, match=r"(?s)'w'.* loses steps.*with_master_weights"):
        ol.check_precision(LOSING[name], PARAMS, **EXTRA_ARGS)
    ol.check_precision(ol.with_master_weights(LOSING[name]), PARAMS, **EXTRA_ARGS)


@pytest.mark.parametrize("name", TO_WRAP)
def test_other_stacks_that_need_the_wrapper(name):
    params = optax.LookaheadParams.init_synced(PARAMS) if name == "lookahead" else PARAMS
    assert errors(TO_WRAP[name], params)[0] < 1e-4
    with pytest.raises(ValueError, match="Wrap the whole chain"):
        ol.check_precision(TO_WRAP[name], params)
    ol.check_precision(ol.with_master_weights(TO_WRAP[name]), params)


@pytest.mark.parametrize("name", EITHER_WAY)
def test_wrappers_that_pass_updates_on_need_nothing(name):
    assert max(errors(EITHER_WAY[name], PARAMS, EITHER_WAY[name], extra_args={})) < 1e-4
    ol.check_precision(EITHER_WAY[name], PARAMS)


@pytest.mark.parametrize("name", [*OPTAX, *CONTRIB])
def test_an_optimizer_of_optax_follows_float32(name):
    assert errors(listed_optimizer(name), PARAMS)[0] < 1e-4


def test_private_gradients_are_aggregated_before_the_wrapper():
    def per_example(tx):
        stack = optax.stateless(lambda grads, _: jax.tree.map(lambda x: jnp.stack([x, x]), grads))
        return optax.chain(stack, tx)

    private = contrib.differentially_private_aggregate(100.0, 0.0, key=0)
    found = train(per_example(optax.chain(private, ol.momentum_sgd(RATE, 0.0))), PARAMS, {})
    wanted = train(
        per_example(contrib.dpsgd(RATE, 100.0, 0.0, 0)), optax.tree.cast(PARAMS, F32), {}
    )
    assert relative_distance(found, wanted, PARAMS) < 1e-4


def test_a_line_search_works_on_the_masters():
    def loss(params):
        return jnp.sum((params["w"].astype(F32) - PARAMS["w"] - 1e-3) ** 2)

    tx, (value, grad) = ol.with_master_weights(optax.lbfgs()), jax.value_and_grad(loss)(PARAMS)
    extra_args = {"value": value, "grad": optax.tree.cast(grad, F32), "value_fn": loss}
    updates, state = tx.update(grad, tx.init(PARAMS), PARAMS, **extra_args)
    assert loss(masters((optax.apply_updates(PARAMS, updates), state))) < 0.01 * value


def test_the_manual_lists_them_all():
    text = (ROOT / "docs/chains.md").read_text(encoding="utf-8")
    assert {*LOSING, *TO_WRAP, *EITHER_WAY, *OPTAX, *CONTRIB} <= set(re.findall(r"`(\w+)`", text))
