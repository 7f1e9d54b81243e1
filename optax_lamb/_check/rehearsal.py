"""Running any optimizer on small stand-ins for the parameters."""

import functools
import re
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from optax_lamb._math.rounding import narrow, widen
from optax_lamb._state import counters
from optax_lamb._state.masters import load_weights, master_params
from optax_lamb._state.readers import all_loss_scales
from optax_lamb._tree import Params, Tree, dtype_of, is_half

_SIZE = 512  # About this many elements stand in for a leaf.
Arrays = dict[str, np.ndarray]  # By the name of the leaf.


def stand_ins(tree: Params, seed: int, lowest: int, highest: int) -> Arrays:
    """Random values with magnitudes from `2**lowest` to `2**highest`.

    Leaves that are alike get equal values, as the two halves of `optax.lookahead` need.
    """

    @functools.cache
    def draw(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        rng, shape = np.random.default_rng(seed), _shrunk(shape)
        values = rng.choice([-1, 1], shape) * 2 ** rng.uniform(lowest, highest, shape)
        return np.asarray(values).astype(dtype)

    return {name: draw(np.shape(x), dtype_of(x)) for name, x in tree.floats.items()}


def _shrunk(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A shape of the same rank with about `_SIZE` elements.

    A short first axis keeps its length, since it may index layers that each have their own rate.
    """
    kept = shape[:1] if shape[1:] and 0 < shape[0] <= 128 else ()
    rest = len(shape) - len(kept)
    return kept + (max(2, round((_SIZE / np.prod(kept)) ** (1 / max(rest, 1)))),) * rest


class Rehearsal:
    """A run in the dtypes of `weights`, with the same gradients on every step.

    Call `restart` to begin it. `params` and `state` are those of the latest step.
    """

    def __init__(
        self,
        tx: optax.GradientTransformation,
        tree: Params,
        weights: Arrays,
        grads: Arrays,
        extra_args: Mapping[str, object],
    ) -> None:
        self._tree, self._given_grads, self._grads = tree, grads, jax.device_put(grads)
        self.params = tree.unflatten(jax.device_put(weights))
        state, update = tx.init(self.params), optax.with_extra_args_support(tx).update

        def step(params: Tree, state: Tree, grads: dict[str, Array]) -> tuple[Tree, Tree]:
            for scale in all_loss_scales(state):
                scale = jnp.minimum(scale, 2.0**15)  # Any more would overflow float16.
                grads = {k: narrow(widen(x) * scale, x.dtype) for k, x in grads.items()}
            given = tree.unflatten({k: x.astype(weights[k].dtype) for k, x in grads.items()})
            given = given.fast if isinstance(given, optax.LookaheadParams) else given
            updates, state = update(given, state, params, **extra_args)
            return optax.apply_updates(params, updates), state

        bound_step, (_, later) = _with_axes_bound(step, self.params, state, self._grads)
        # The types in a loop cannot change, but Optax's own state may widen on its first step.
        state = jax.tree.map(
            lambda x, y: jnp.asarray(x, y.dtype) if is_half(x) else x, state, later
        )

        @jax.jit
        def loop(params: Tree, state: Tree, grads: Tree, steps: int) -> tuple[Tree, Tree]:
            def body(i: Array, run: tuple[Tree, Tree]) -> tuple[Tree, Tree]:
                return bound_step(run[0], counters.with_short_accumulation(run[1], i), grads)

            return jax.lax.fori_loop(0, steps, body, (params, state))

        self._loop, self.state, self._first_state = loop, state, state

    def restart(self, with_gradients: bool) -> None:
        """Goes back to the state from `init`, with the given gradients or with zeros."""
        self.state, grads = self._first_state, self._given_grads
        self._grads = jax.device_put(
            grads if with_gradients else jax.tree.map(np.zeros_like, grads)
        )
        if with_gradients:
            # With constant gradients, all of Adam's steps would have one length. One large gradient
            # first sets `nu`, and then the steps differ as much as the gradients do.
            large = jax.device_put(jax.tree.map(np.sign, grads))
            self.params, self.state = self._loop(self.params, self.state, large, 1)

    def skip_to(self, step: int) -> None:
        self.state = counters.skipped_to(step, self.state, self._first_state)

    def go_on(self, weights: Arrays, steps: int) -> tuple[Arrays, Arrays]:
        """Takes so many steps from `weights`, and returns the run's parameters and masters."""
        given = self._tree.unflatten(weights)
        start = load_weights(self.state, self.params, given, keeps_dither=False)
        self.params, self.state = self._loop(*start, self._grads, steps)
        masters = master_params(self.state, self.params)
        return jax.device_get((Params(self.params).floats, Params(masters).floats))


def _with_axes_bound(step: Callable[..., Tree], *args: Tree) -> tuple[Callable[..., Tree], Tree]:
    """A `step` that runs outside `shard_map`, and the types of its result.

    An optimizer does not tell which `axis_name` it uses, but JAX's error does. Each such name is
    then bound to an axis of length 1.
    """
    try:
        return (jitted := jax.jit(step)), jitted.eval_shape(*args)
    except (NameError, ValueError) as error:
        if not (unbound := re.search(r"unbound axis name: (\w+)", f"{error} {error.__context__}")):
            raise

    def bound(*args: Tree) -> Tree:
        mapped = jax.vmap(lambda: step(*args), axis_name=unbound[1], axis_size=1)
        return jax.tree.map(lambda x: x[0], mapped())

    return _with_axes_bound(bound, *args)
