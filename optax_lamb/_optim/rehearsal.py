"""Running any optimizer on small stand-ins for the parameters."""

import functools
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from optax_lamb._math.rounding import narrow, widen
from optax_lamb._optim.loss_scaling import LossScaleState
from optax_lamb._optim.states import find
from optax_lamb._optim.weights import load_weights, master_params
from optax_lamb._tree import Params, Tree, dtype_of, is_half

_SIZE = 512  # About this many elements stand in for a leaf.
Arrays = dict[str, Any]  # By the name of the leaf.


def stand_ins(tree: Params, seed: int, lowest: int, highest: int) -> Arrays:
    """Random values with magnitudes from `2**lowest` to `2**highest`.

    Leaves that are alike get equal values, as the two halves of `optax.lookahead` need.
    """

    @functools.cache
    def draw(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        rng, shape = np.random.default_rng(seed), _shrunk(shape)
        values = rng.choice([-1, 1], shape) * 2 ** rng.uniform(lowest, highest, shape)
        return np.asarray(values).astype(dtype)

    return {name: draw(np.shape(x), dtype_of(x)) for name, x in tree.floats.items()}


def _shrunk(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A short first axis stays, since it may index layers that each have their own rate."""
    kept = shape[:1] if shape[1:] and 0 < shape[0] <= 128 else ()
    rest = len(shape) - len(kept)
    return kept + (max(2, round((_SIZE / np.prod(kept)) ** (1 / max(rest, 1)))),) * rest


class Rehearsal:
    """A run in the dtypes of `weights`, whose gradients never change. `restart` begins it."""

    def __init__(self, tx: Any, tree: Params, weights: Arrays, grads: Arrays, extra: Any) -> None:
        self._tree, self._given, self._grads = tree, grads, jax.device_put(grads)
        self.params = tree.unflatten(jax.device_put(weights))
        state, update = tx.init(self.params), optax.with_extra_args_support(tx).update

        def step(params: Tree, state: Any, grads: Arrays) -> tuple[Tree, Any]:
            for scaling in find(state, LossScaleState):
                scale = jnp.minimum(scaling.scale, 2.0**15)  # Any more would overflow float16.
                grads = {k: narrow(widen(x) * scale, x.dtype) for k, x in grads.items()}
            given = tree.unflatten({k: x.astype(weights[k].dtype) for k, x in grads.items()})
            given = given.fast if isinstance(given, optax.LookaheadParams) else given
            updates, state = update(given, state, params, **extra)
            return optax.apply_updates(params, updates), state

        bound, (_, after) = _with_axes(step, self.params, state, self._grads)
        # A loop needs types that stay, but Optax's own state can widen on its first step.
        state = jax.tree.map(
            lambda x, y: jnp.asarray(x, y.dtype) if is_half(x) else x, state, after
        )

        @jax.jit
        def loop(params: Tree, state: Any, grads: Arrays, steps: int) -> tuple[Tree, Any]:
            def body(i: Array, run: tuple[Tree, Any]) -> tuple[Tree, Any]:
                return bound(run[0], _hurried(run[1], i), grads)

            return jax.lax.fori_loop(0, steps, body, (params, state))

        self._loop, self.state, self.first_state = loop, state, state

    def restart(self, with_gradients: bool) -> None:
        """Goes back to the state from `init`, with gradients of zero or those of the rehearsal."""
        self.state = self.first_state
        self._grads = {k: x if with_gradients else np.zeros_like(x) for k, x in self._given.items()}
        self._grads = jax.device_put(self._grads)
        if with_gradients:  # After a large one, Adam's steps are as unequal as the gradients are.
            first = jax.device_put({name: np.sign(x) for name, x in self._given.items()})
            self.params, self.state = self._loop(self.params, self.state, first, 1)

    def skip_to(self, step: int) -> None:
        """Sets every counter that has risen to `step`, so that schedules act as they will then."""

        def skipped(first: Any, now: Any) -> Any:
            is_counter = np.shape(now) == () and dtype_of(now) in (jnp.int32, jnp.int64)
            return jnp.full_like(now, step) if is_counter and now > first else now

        self.state = jax.tree.map(skipped, self.first_state, self.state)

    def go_on(self, weights: Arrays, steps: int) -> tuple[Arrays, Arrays]:
        """The parameters and masters after so many more steps, which start from `weights`."""
        start = load_weights(self.state, self.params, self._tree.unflatten(weights))
        self.params, self.state = self._loop(*start, self._grads, steps)
        masters = master_params(self.state, self.params)
        return jax.device_get((Params(self.params).floats, Params(masters).floats))


def _hurried(state: Any, step: Array) -> Any:
    """Makes every `optax.MultiSteps` run its optimizer once in four steps, however long its period.

    It counts modulo that period, so the step after -2 is its last. That one is left alone because
    it is an odd step. The mean of equal gradients does not depend on how they are weighted.
    """

    def hurry(part: Any) -> Any:
        if not isinstance(part, optax.MultiStepsState):
            return part
        return part._replace(
            mini_step=jnp.where((part.mini_step >= 2) & (step % 2 == 0), -2, part.mini_step)
        )

    return jax.tree.map(hurry, state, is_leaf=lambda x: isinstance(x, optax.MultiStepsState))


def _with_axes(step: Callable[..., Any], *args: Any) -> tuple[Callable[..., Any], Any]:
    """`step` with each `axis_name` that it asks for bound to one shard, and its result's types."""
    try:
        return (jitted := jax.jit(step)), jitted.eval_shape(*args)
    except (NameError, ValueError) as error:
        if not (unbound := re.search(r"unbound axis name: (\w+)", f"{error} {error.__context__}")):
            raise

    def bound(*args: Any) -> Any:
        mapped = jax.vmap(lambda: step(*args), axis_name=unbound[1], axis_size=1)
        return jax.tree.map(lambda x: x[0], mapped())

    return _with_axes(bound, *args)
