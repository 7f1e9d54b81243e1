"""Setting a state's counters ahead, to see how an optimizer will act later in a run."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from optax_lamb._math.array_types import dtype_or_none
from optax_lamb._tree import Tree


def skipped_to(step: int, state: Tree, first_state: Tree) -> Tree:
    """`state` with its counters at `step`, so that schedules act as they will then.

    A counter is any integer scalar that has risen since `first_state`, whatever its class.
    """

    def skipped(first: Array, now: Array) -> Array:
        is_integer = np.shape(now) == () and dtype_or_none(now) in (jnp.int32, jnp.int64)
        return jnp.full_like(now, step) if is_integer and now > first else now

    return jax.tree.map(skipped, first_state, state)


def with_short_accumulation(state: Tree, step: Array) -> Tree:
    """Called before each step, makes any `optax.MultiSteps` run its optimizer once in four steps.

    It runs the optimizer when `mini_step` is its period minus 1, and counts modulo that period. So
    from -2 it goes to that last value, whatever the period. We set -2 only on even steps, so the
    last value, which follows on an odd one, is left alone. The count also weights the running mean,
    but that does not matter if all gradients are equal.
    """

    def is_accumulator(part: Tree) -> bool:
        return isinstance(part, optax.MultiStepsState)

    def shortened(part: Tree) -> Tree:
        if not is_accumulator(part):
            return part
        is_due = (part.mini_step >= 2) & (step % 2 == 0)
        return part._replace(mini_step=jnp.where(is_due, -2, part.mini_step))

    return jax.tree.map(shortened, state, is_leaf=is_accumulator)
