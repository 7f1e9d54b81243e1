"""Which gradients an optimizer needs, and whether `layerwise` can run it on one layer at a time."""

import contextlib
import warnings
from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple, NoReturn

import jax
import numpy as np
import optax

from optax_lamb._analysis import contents
from optax_lamb._analysis.precision import require_masters, state_and_options
from optax_lamb._analysis.programs import RANDOM_DRAW, Slot, TracedUpdate, dependence
from optax_lamb._base.arrays import is_key
from optax_lamb._base.trees import Params, Path, Tree, name_of
from optax_lamb._format import TrustRatioState
from optax_lamb._state.entries import Entry, describe, describe_by_field


class Leaves(NamedTuple):
    """Three sets of floating-point leaves, by their indices in the parameters."""

    needed: set[int]  # For any other leaf, a gradient of zeros is proved to give the same result.
    trained: set[int]  # Their gradients can change their weights, and so count in the norm.
    moving: set[int]  # The update of any other leaf is proved to be zero.


def check_optimizer(
    tx: optax.GradientTransformationExtraArgs,
    shapes: Tree,
    stacked: Tree,
    common_places: Container[Path],
    extra_args: Mapping[str, object],
) -> Leaves:
    """Raises unless `tx` can step the leaves, and the layers of the `stacked` ones, in turn.

    `shapes` has one layer of each stack, and `stacked` is the same with all other leaves masked.
    The arrays of the state at the `common_places` belong to no leaf.
    """
    state, options = state_and_options(tx, shapes)
    traced = TracedUpdate(tx.update, shapes, state, shapes, extra_args)
    flow = _Flow(traced)
    flow.refuse_combined_leaves()
    for copies in _traces_with_copies(tx, stacked, extra_args):
        _Flow(copies).refuse_combined_leaves()

    tree, entries = Params(shapes, allow_quantized=True), describe_by_field(state, shapes)
    paths, of_stacks = set(tree.paths.values()), set(Params(stacked, True).paths.values())
    common = [x for x in entries if x.place in common_places and x.kind is not TrustRatioState]
    once = [x for x in entries if is_kept_once(x, paths)]
    flow.refuse_shared_arrays(flow.slots_of(common), paths)
    flow.refuse_shared_arrays(flow.slots_of(once), of_stacks)
    flow.refuse_repeated_noise(flow.slots_of(once))
    updates = contents.of_updates(traced, of_grads=contents.Content.UNRELATED)
    require_masters(traced, updates, describe(state, shapes), options)

    moving = {path for path, content in updates.items() if content is not contents.Content.ZERO}
    floats = {path: i for i, (name, path) in enumerate(tree.paths.items()) if name in tree.floats}
    found = (*flow.needed_and_trained(), moving)
    return Leaves(*({floats[path] for path in x if path in floats} for x in found))


def is_kept_once(entry: Entry, param_paths: Container[Path]) -> bool:
    """Whether an array of the state serves all layers, as a count does. The others are stacked."""
    return not np.ndim(entry.value) and entry.path not in param_paths


def _traces_with_copies(
    tx: optax.GradientTransformationExtraArgs, shapes: Tree, extra_args: Mapping[str, object]
) -> Iterator[TracedUpdate]:
    """Traces of `tx` on trees that hold each leaf twice. They serve only to refuse it.

    If a global clip covers a single leaf, the real tree cannot show that it would combine layers.
    The first tree keeps the start of each path, and the second its end, so that labels of either
    kind put a copy in the group of its leaf.
    """
    if not jax.tree.leaves(shapes):
        return
    for tree in (jax.tree.map(lambda x: [x, x], shapes), (shapes, shapes)):
        traced = None
        # These are raised by an optimizer that expects exactly the user's structure.
        wrong_structure = contextlib.suppress(AttributeError, LookupError, TypeError, ValueError)
        with wrong_structure, warnings.catch_warnings(action="ignore"):
            traced = TracedUpdate(tx.update, tree, jax.eval_shape(tx.init, tree), tree, extra_args)
        if traced:
            yield traced


class _Flow:
    """Which inputs reach each result of an optimizer, in this step or through its state later."""

    def __init__(self, traced: TracedUpdate) -> None:
        self._inputs = traced.inputs
        of_results, of_effects = dependence(traced.program)
        self._read = of_effects.union(*of_results)
        self._sources = {x[:2]: found for x, found in zip(traced.results, of_results, strict=True)}
        updated = [x.path for x in traced.results if x.tree == "updates"]
        self._reaching_update = {path: self._reaching("updates", path) for path in updated}

    def needed_and_trained(self) -> tuple[set[Path], set[Path]]:
        read = [x for i, x in enumerate(self._inputs) if i in self._read]
        reaching = [x for slots, _ in self._reaching_update.values() for x in slots]
        return _paths_of_gradients(read), _paths_of_gradients(reaching)

    def refuse_combined_leaves(self) -> None:
        for path, (slots, _) in self._reaching_update.items():
            for slot in slots:
                if slot.tree in ("grads", "params") and slot.path != path:
                    _refuse_combined(path)

    def slots_of(self, entries: list[Entry]) -> list[Slot]:
        ids = {id(x.value) for x in entries}
        return [x for x in self._inputs if x.tree == "state" and id(x.value) in ids]

    def refuse_shared_arrays(self, arrays: list[Slot], leaves: Container[Path]) -> None:
        """These `arrays` of the state serve all those `leaves`, and so must depend on none."""
        for array in arrays:
            for slot in self._reaching("state", array.path)[0]:
                if slot.tree in ("grads", "params") and slot.path in leaves:
                    _refuse_combined(slot.path)

    def refuse_repeated_noise(self, kept_once: list[Slot]) -> None:
        """Each layer gets keys of its own in place of those that the state keeps once."""
        extra_args = [x for x in self._inputs if x.tree == "extra_args"]
        keys = {x[:2] for x in kept_once + extra_args if is_key(x.value)}
        for path, (slots, is_random) in self._reaching_update.items():
            if is_random and keys.isdisjoint(x[:2] for x in slots):
                raise ValueError(
                    f"`tx` would draw the same random numbers for each layer, as at leaf "
                    f"'{name_of(path)}'. Let it draw them from one `jax.random.key`, which it "
                    "keeps in its state or takes as an extra argument."
                )

    def _reaching(self, tree: str, path: Path) -> tuple[list[Slot], bool]:
        """The inputs that reach this result, and whether a random draw does."""
        found, new = set[int](), set(self._sources.get((tree, path), ()))
        while new:
            found |= new
            # An array of the state is an earlier step's result. No other input is.
            earlier = (self._sources.get(self._inputs[i][:2], ()) for i in new - {RANDOM_DRAW})
            new = set[int]().union(*earlier) - found
        return [self._inputs[i] for i in sorted(found - {RANDOM_DRAW})], RANDOM_DRAW in found


def _paths_of_gradients(slots: list[Slot]) -> set[Path]:
    return {x.path for x in slots if x.tree == "grads"}


def _refuse_combined(path: Path) -> NoReturn:
    raise ValueError(
        f"`tx` needs all gradients at once: it combines leaf '{name_of(path)}' with others, and "
        "`layerwise` shows it one layer at a time. For a global clip, take that out of `tx` and "
        "pass `max_norm` to `layerwise`, which also skips a step that is not finite. For loss "
        "scaling, train in bfloat16, which needs none. Any other such transform needs the standard "
        "training step."
    )
