"""Runs an optimizer on a *part* of the parameters: some leaves, or one layer of some stacks.

The optimizer sees the user's tree each time, so that names and masks work. The other leaves are
masked out, as in a group of `optax.partition`. A layer keeps its axis, with a length of 1, so that
ranks and axes mean what they do in the standard training step.

The state is handled as a dictionary of its arrays by their places. An array that exists even for no
leaves, such as a count, is *common* to all parts. Each part reads the old one, and `advance` gives
the new one.
"""

import functools
from collections.abc import Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from optax_lamb._analysis.dependence import is_kept_once
from optax_lamb._base.arrays import is_trainable, on_device
from optax_lamb._base.trees import Params, Path, Tree, prefixes, refilled, with_paths
from optax_lamb._base.xla_hints import by_platform, following_sharding
from optax_lamb._format import LayerwiseState, TrustRatioState
from optax_lamb._layerwise import keys
from optax_lamb._layerwise.streaming import Arrays, Stack
from optax_lamb._state.entries import Entry, describe_by_field
from optax_lamb._step.skipping import update_unless


class Optimizer:
    """The optimizer `tx` for these `params`, of which the leaves in `axes` are stacked.

    Attributes:
        shapes: Each leaf as `tx` sees it, by its index.
        depths: The number of layers of each stacked leaf.
        common_places: Those of the common arrays, within either field of the state.
    """

    def __init__(
        self, tx: optax.GradientTransformationExtraArgs, params: Tree, axes: Mapping[int, int]
    ) -> None:
        self.tx, self.axes = tx, axes
        leaves, self._structure = jax.tree.flatten(params)
        self.depths = {leaf: leaves[leaf].shape[axis] for leaf, axis in axes.items()}
        self.shapes: Arrays = jax.eval_shape(self.as_seen, dict(enumerate(leaves)))
        self.common_places = self.places_for([])
        self._parts: dict[tuple[tuple[int, ...], bool], Part] = {}

    def masked(self, leaves: Arrays) -> Tree:
        """The user's tree, with only these leaves in it."""
        filled = [leaves.get(index, optax.MaskedNode()) for index in self.shapes]
        return jax.tree.unflatten(self._structure, filled)

    def places_for(self, leaves: Iterable[int]) -> set[Path]:
        """Those of the arrays in a state for these leaves alone."""
        shapes = self.masked({leaf: self.shapes[leaf] for leaf in leaves})
        return {x.place for x in describe_by_field(jax.eval_shape(self.tx.init, shapes), shapes)}

    def is_common(self, place: Path) -> bool:
        return place[1:] in self.common_places

    def by_depth(self, leaves: Iterable[int]) -> dict[int | None, list[int]]:
        """The leaves that can be one part. Those that are not stacked come under None."""
        groups: dict[int | None, list[int]] = {}
        for leaf in leaves:
            groups.setdefault(self.depths.get(leaf), []).append(leaf)
        return groups

    def part(self, leaves: Iterable[int], is_stacked: bool) -> "Part":
        if (key := (tuple(sorted(leaves)), is_stacked)) not in self._parts:
            self._parts[key] = Part(self, list(key[0]), is_stacked)
        return self._parts[key]

    def advance(self, state: Arrays, skip: Array, extra_args: Mapping[str, object]) -> Arrays:
        """The new common arrays. They depend on no gradient, so a step of no leaves gives them."""
        new: Arrays = {}
        for is_stacked in (False, True):
            part = self.part([], is_stacked)
            kept = [k for k in part.entries if k in state and k not in part.logs]
            old = part.init({}) | {k: part.for_one_layer(k, state[k]) for k in kept}
            _, stepped = part.step({}, {}, old, skip, extra_args)
            new |= {k: part.for_all_layers(k, stepped[k]) for k in kept}
        return new

    def as_seen(self, leaves: Arrays) -> Arrays:
        """As `tx` gets them: on the device, and only the first layer of a stack."""
        return {
            i: Stack(x, self.axes[i]).layer(0) if i in self.axes else on_device(x)
            for i, x in keys.hidden(leaves).items()
        }


class Part:
    """Some leaves that are stepped together. They are all stacked, or none is.

    Attributes:
        template: The shapes of the state for these leaves alone, or for one layer of them.
        entries: Its arrays by their places in the `LayerwiseState`.
        own: The entries that no other part has, nor any other layer.
        logs: Those of the trust ratios and their `leaf_ids`, which have a column for each leaf.
    """

    def __init__(self, optimizer: Optimizer, leaves: list[int], is_stacked: bool) -> None:
        self._optimizer, self.leaves = optimizer, leaves
        self._is_stacked = is_stacked and bool(optimizer.axes)
        shapes = optimizer.masked({i: optimizer.shapes[i] for i in leaves})
        self.template = jax.eval_shape(optimizer.tx.init, shapes)
        field = LayerwiseState._fields[is_stacked]
        self.entries = {(field, *x.place): x for x in describe_by_field(self.template, shapes)}
        paths = Params(shapes, allow_quantized=True).paths.values()
        self._leaf_at = dict(zip(paths, self.leaves, strict=True))
        # These are no sets, whose order would differ between processes and so change the program.
        self.logs = {
            k: x
            for k, x in self.entries.items()
            if x.kind is TrustRatioState and x.field != "layer_ratios"
        }
        self.own = {
            place: entry
            for place, entry in self.entries.items()
            if entry.place not in optimizer.common_places and not self._is_kept_once(place)
        }

    def init(self, weights: Arrays) -> Arrays:
        params = self._optimizer.masked(weights)
        state, by_path = self._optimizer.tx.init(params), dict(with_paths(params))

        def sharded(entry: Entry) -> Array:
            """Under `jit`, the zeros of an Optax optimizer would be replicated."""
            weight: Tree = by_path.get(entry.path)
            mirrors = is_trainable(weight) and np.shape(weight) == np.shape(entry.value)
            return following_sharding(entry.value, weight) if mirrors else entry.value

        arrays = map(sharded, describe_by_field(state, params))
        return dict(zip(self.entries, arrays, strict=True))

    def axis_of(self, place: Path) -> int | None:
        """The axis of the layers in this array. None if one layer's array has no such axis."""
        entry = self.entries[place]
        leaf = self._leaf_at.get(entry.path)
        if leaf is not None and self._optimizer.shapes[leaf].shape == entry.value.shape:
            return self._optimizer.axes[leaf]
        return 0 if entry.path and entry.value.shape[:1] == (1,) else None

    def as_slice(self, place: Path, x: Array) -> Array:
        """One layer's array, with an axis for the layers."""
        return x[None] if self.axis_of(place) is None else x

    def for_all_layers(self, place: Path, x: Array) -> Array:
        """An array that is the same for all layers, as it is saved: with a row for each of them."""
        if not self._is_stacked or self._is_kept_once(place):
            return x
        return jnp.repeat(self.as_slice(place, x), max(self._optimizer.depths.values()), 0)

    def for_one_layer(self, place: Path, saved: Array) -> Array:
        if not self._is_stacked or self._is_kept_once(place):
            return on_device(saved)
        return saved[:1] if self.axis_of(place) == 0 else saved[0]

    def read(self, state: Arrays) -> tuple[Arrays, Arrays]:
        """This part's arrays in the `state`: those that it changes, and the others."""
        for place, entry in self.entries.items():
            if place not in state:
                raise ValueError(
                    f"The state's `{place[0]}` lacks {entry}. Make it with this trainer's `init`, "
                    "for the same loss. `convert_state` carries a run over from any other."
                )
        changed = {k: state[k] for k in self.own}
        others = {k: self.for_one_layer(k, state[k]) for k in self.entries if k not in self.own}
        for ratios, ids, columns in self._columns_of_logs(state):
            changed[ratios] = state[ratios][self._rows()][..., columns]
            others[ids] = others[ids][columns]
            del others[ratios]
        misfits = [k for k, x in others.items() if x.shape != self.entries[k].value.shape]
        for place in misfits + self._shared_with_other_leaves():
            raise ValueError(
                f"`tx` keeps {self.entries[place]} for all leaves together, or by their order, and "
                "`layerwise` steps a few at a time. Keep such arrays in a tree like the parameters."
            )
        return changed, others

    def written(self, state: Arrays, new: Arrays) -> Arrays:
        """The `new` arrays that are not common, in the shapes that they have in the `state`."""
        arrays = {k: x for k, x in new.items() if not self._optimizer.is_common(k)}
        for ratios, _, columns in self._columns_of_logs(state):
            arrays[ratios] = state[ratios].at[*self._rows(), columns].set(new[ratios])
        return arrays

    def step(
        self,
        weights: Arrays,
        grads: Arrays,
        state: Arrays,
        skip: Array | None,
        extra_args: Mapping[str, object],
    ) -> tuple[Arrays, Arrays]:
        """The new weights and state. A leaf that is not in `grads` has a gradient of zero."""
        masked, tx = self._optimizer.masked, self._optimizer.tx
        grads = {i: grads[i] if i in grads else jnp.zeros_like(x) for i, x in weights.items()}
        old = refilled(self.template, [state[place] for place in self.entries])
        updates, new = update_unless(skip, tx, masked(grads), old, masked(weights), extra_args)
        tree = Params(masked(weights), allow_quantized=True)
        remedy = "`tx` sees one layer at a time, so it cannot hold an array for all layers."
        updates = tree.gradients(updates, "update", remedy)
        stepped = tree.leaves | optax.apply_updates({k: tree.floats[k] for k in updates}, updates)
        arrays = dict(zip(self.entries, jax.tree.leaves(new), strict=True))
        return dict(zip(sorted(weights), stepped.values(), strict=True)), arrays

    def step_layer(
        self,
        weights: Arrays,
        grads: Arrays,
        slices: Arrays,
        others: Arrays,
        skip: Array,
        extra_args: Mapping[str, object],
    ) -> tuple[Arrays, Arrays, Arrays]:
        """`step` for one layer's `slices` of the arrays that it changes, which keep their axis."""
        lacks_axis = {k for k in slices if self.axis_of(k) is None}
        state = others | {k: x[0] if k in lacks_axis else x for k, x in slices.items()}

        def step(skip: Array | None) -> tuple[Arrays, Arrays]:
            return self.step(weights, grads, state, skip, extra_args)

        # A CPU would read the stacked arrays in several loops while it writes them, and so copy
        # them whole for each layer. Around a condition, it copies just the layer out and back in.
        weights, new = by_platform(
            plain=lambda: step(skip),
            cpu=lambda: lax.cond(skip, lambda: (weights, state), lambda: step(None)),
        )
        slices = {k: self.as_slice(k, new[k]) for k in slices}
        return weights, slices, {k: new[k] for k in others}

    def _shared_with_other_leaves(self) -> list[Path]:
        """The places that other leaves would claim too, as in a state that is a flat list."""
        optimizer, unclear = self._optimizer, []
        for place, entry in self.entries.items():
            is_known = entry.place in optimizer.common_places or entry.kind is TrustRatioState
            if not is_known and self._leaf_at.keys().isdisjoint(prefixes(entry.path)):
                unclear.append(place)
        if not unclear:
            return []
        in_field = {x for x in optimizer.shapes if (x in optimizer.axes) == self._is_stacked}
        claimed = optimizer.places_for(in_field - set(self.leaves))
        return [place for place in unclear if place[1:] in claimed]

    def _is_kept_once(self, place: Path) -> bool:
        return self._is_stacked and is_kept_once(self.entries[place], self._leaf_at)

    def _rows(self) -> tuple[slice, ...]:
        """Those of this part in a log. A stacked log has as many as the deepest stack."""
        return (slice(self._optimizer.depths[self.leaves[0]]),) if self._is_stacked else ()

    def _columns_of_logs(self, state: Arrays) -> list[tuple[Path, Path, Array]]:
        """For each log, the places of its ratios and its ids, and the columns of these leaves."""
        found = []
        for ids, own_ids in self._own_leaf_ids.items():
            all_ids = self.for_one_layer(ids, state[ids])
            columns = (own_ids[:, None] == all_ids[None]).all(-1).argmax(1)
            found.append(((*ids[:-1], "ratios"), ids, columns))
        return found

    @functools.cached_property
    def _own_leaf_ids(self) -> Arrays:
        def from_init() -> Arrays:
            arrays = self.init({i: jnp.zeros_like(self._optimizer.shapes[i]) for i in self.leaves})
            return {place: arrays[place] for place in self.logs if place[-1] == "leaf_ids"}

        return jax.jit(from_init)() if self.logs else {}
