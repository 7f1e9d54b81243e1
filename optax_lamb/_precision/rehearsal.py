"""Tracing any optimizer's step, and running it on stand-ins for the parameters."""

import re
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from optax_lamb._math.array_types import is_half
from optax_lamb._math.rounding import narrow, widen
from optax_lamb._precision import counters, fingerprints
from optax_lamb._precision.fingerprints import Fingerprint
from optax_lamb._precision.stand_ins import Arrays, Fingerprints, Shapes, StandIns
from optax_lamb._state.entries import describe_by_field
from optax_lamb._state.readers import all_loss_scales
from optax_lamb._state.roles import Role
from optax_lamb._state.weights import half_weights, load_weights
from optax_lamb._tree import Params, Tree

_Run = tuple[Tree, Tree]  # The parameters and the state.
_Kept = dict[int, Array]  # Some arrays of a run, by their places among its leaves.


class Stack:
    """The user's optimizer, for the trainable leaves of `tree` in any shapes and dtypes."""

    def __init__(
        self, tx: optax.GradientTransformation, tree: Params, extra_args: Mapping[str, object]
    ) -> None:
        self.tree, self._tx, self._extra_args = tree, optax.with_extra_args_support(tx), extra_args
        self.names = {tree.paths[name]: name for name in tree.floats}
        self.step = jax.jit(self._step)

    def start(self, weights: Mapping[str, Array]) -> _Run:
        params = self.tree.unflatten(weights)
        return params, self._tx.init(params)

    def fingerprints(self, shapes: Shapes) -> Fingerprints:
        """For each leaf, that of all that the first step computes for it."""

        def first_step(weights: dict[str, Array], grads: dict[str, Array]) -> Tree:
            params, state = self.step(self.start(weights), grads)
            results = {name: {"param": x} for name, x in Params(params).floats.items()}
            for entry in describe_by_field(state, params):
                if entry.path in self.names and entry.role is not Role.LOG:
                    results[self.names[entry.path]][str((entry.part, entry.field))] = entry.value
            return results

        try:
            program, results = jax.make_jaxpr(first_step, return_shape=True)(shapes, shapes)
        except (NameError, ValueError) as error:
            # An optimizer does not tell which `axis_name` it uses, but JAX's error does.
            if not (axis := re.search(r"unbound axis name: (\w+)", f"{error} {error.__context__}")):
                raise
            self._bind_axis(axis[1])
            return self.fingerprints(shapes)
        leaves = jax.tree.leaves(shapes)
        inputs = [Fingerprint(hash((kind, x))) for kind in ("weight", "grad") for x in leaves]
        structure = jax.tree.structure(results)
        found = jax.tree.unflatten(structure, fingerprints.of_results(program, inputs))
        return {k: Fingerprint.of(tuple(x), list(x.values()), own=x) for k, x in found.items()}

    def _step(self, run: _Run, grads: dict[str, Array]) -> _Run:
        params, state = run
        for scale in all_loss_scales(state):
            scale = jnp.minimum(scale, 2.0**15)  # Any more would overflow float16.
            grads = {k: narrow(widen(x) * scale, x.dtype) for k, x in grads.items()}
        given = optax.tree.cast_like(self.tree.unflatten(grads), params)
        given = given.fast if isinstance(given, optax.LookaheadParams) else given
        updates, state = self._tx.update(given, state, params, **self._extra_args)
        return optax.apply_updates(params, updates), state

    def _bind_axis(self, name: str) -> None:
        """Lets the step run outside `shard_map`, with an axis of length 1 by this name."""
        step = self.step

        def bound(run: _Run, grads: dict[str, Array]) -> _Run:
            mapped = jax.vmap(lambda: step(run, grads), axis_name=name, axis_size=1)
            return jax.tree.map(lambda x: x[0], mapped())

        self.step = jax.jit(bound)


class Rehearsal:
    """A run in the dtypes of `weights`, with the same gradients on every step.

    The stack sees all leaves, but those that share a stand-in share its arrays, and only the first
    one's results are kept. XLA then drops the work for the others. Call `restart` to begin.
    """

    def __init__(self, stack: Stack, stand_ins: StandIns, weights: Arrays, grads: Arrays) -> None:
        self._stack, self._name_for = stack, stand_ins.name_for
        self._weights, self._given_grads, self._grads = weights, grads, grads
        self._play = jax.jit(self._round)

        def start(weights: dict[str, Array], grads: dict[str, Array]) -> _Kept:
            run = stack.start(self._for_all_leaves(weights))
            later = stack.step.eval_shape(run, self._for_all_leaves(grads))
            self._plan_sharing(run)
            # The types in a loop cannot change, but Optax's own state may widen on its first step.
            return self._kept(
                jax.tree.map(lambda x, y: x.astype(y.dtype) if is_half(x) else x, run, later)
            )

        self._arrays = self._first_arrays = jax.jit(start)(weights, grads)

    @property
    def run(self) -> _Run:
        """The parameters and the state after the latest step."""
        return self._whole(self._arrays)

    def restart(self, with_gradients: bool) -> None:
        """Goes back to the state from `init`, with the given gradients or with zeros."""
        self._arrays, grads = self._first_arrays, self._given_grads
        self._grads = grads if with_gradients else jax.tree.map(np.zeros_like, grads)
        if with_gradients:
            # With constant gradients, all of Adam's steps would have one length. One large gradient
            # first sets `nu`, and then the steps differ as much as the gradients do.
            large = jax.tree.map(np.sign, grads)
            self._arrays, _ = self._play(self._arrays, self._weights, large, 1)

    def skip_to(self, step: int) -> None:
        self._arrays = counters.skipped_to(step, self._arrays, self._first_arrays)

    def go_on(self, weights: Arrays, steps: int) -> tuple[Arrays, Arrays]:
        """Takes so many steps from `weights`, and returns the stand-ins' parameters and masters."""
        weights = {name: x.astype(self._weights[name].dtype) for name, x in weights.items()}
        self._arrays, ends = self._play(self._arrays, weights, self._grads, steps)
        return jax.device_get(ends)

    def _round(self, arrays: _Kept, weights: Tree, grads: Tree, steps: int) -> tuple[_Kept, Tree]:
        def step(i: Array, arrays: _Kept) -> _Kept:
            params, state = self._whole(arrays)
            run = params, counters.with_short_accumulation(state, i)
            new = self._kept(self._stack.step(run, self._for_all_leaves(grads)))
            return new | {place: arrays[place] for place in self._logs}

        tree, (params, state) = self._stack.tree, self._whole(arrays)
        start = load_weights(state, params, tree.unflatten(weights), keeps_dither=False)
        arrays = jax.lax.fori_loop(0, steps, step, self._kept(start))
        params, state = self._whole(arrays)
        floats, half = Params(params).floats, half_weights(state, params)
        ends = {name: floats[name] for name in weights}
        masters = {k: half[tree.paths[k]].master() for k, x in ends.items() if is_half(x)}
        return arrays, (ends, ends | masters)

    def _plan_sharing(self, run: _Run) -> None:
        """Finds the place of the array that stands for each leaf of a run, and of its logs."""
        params, state = run
        keys: list[object] = [self._name_for[name] for name in self._stack.tree.floats]
        self._logs: list[int] = []  # They are never written, or every leaf's step would be needed.
        for place, entry in enumerate(describe_by_field(state, params), len(keys)):
            name = self._stack.names.get(entry.path)
            if entry.role is Role.LOG:
                self._logs.append(place)
                name = None
            keys.append((entry.part, entry.field, self._name_for[name]) if name else place)
        first_with: dict[object, int] = {}
        self._sources = [first_with.setdefault(key, place) for place, key in enumerate(keys)]
        self._structure = jax.tree.structure(run)

    def _for_all_leaves(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        return {name: arrays[stand_in] for name, stand_in in self._name_for.items()}

    def _kept(self, run: _Run) -> _Kept:
        leaves = jax.tree.leaves(run)
        return {place: leaves[place] for place in self._sources}

    def _whole(self, arrays: _Kept) -> _Run:
        return jax.tree.unflatten(self._structure, [arrays[place] for place in self._sources])
