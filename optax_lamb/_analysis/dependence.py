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
from optax_lamb._base.trees import Path, Tree, name_of, with_paths
from optax_lamb._state.entries import Entry, describe, describe_by_field

_LAYERS = "1"  # The first key in the path of each leaf of the layers, in `(shared, layers)`.


class Leaves(NamedTuple):
    """The paths of three sets of leaves."""

    needed: set[Path]  # For any other leaf, a gradient of zeros is proved to give the same result.
    trained: set[Path]  # Their gradients can change their weights, and so count in the norm.
    moving: set[Path]  # The update of any other leaf is proved to be zero.


def check_optimizer(
    tx: optax.GradientTransformationExtraArgs, shapes: Tree, extra_args: Mapping[str, object]
) -> Leaves:
    """Raises unless `tx` can step the layers in turn. `shapes` has only one layer."""
    state, options = state_and_options(tx, shapes)
    traced = TracedUpdate(tx.update, shapes, state, shapes, extra_args)
    flow = _Flow(traced)
    flow.refuse_combined_leaves()
    for copies in _traces_with_copies(tx, shapes, extra_args):
        _Flow(copies).refuse_combined_leaves()

    paths = dict(with_paths(shapes))
    once = {id(x.value) for x in describe_by_field(state, shapes) if is_kept_once(x, paths)}
    flow.refuse_what_layers_would_share([x for x in traced.inputs if id(x.value) in once])
    updates = contents.of_updates(traced, of_grads=contents.Content.UNRELATED)
    require_masters(traced, updates, describe(state, shapes), options)
    moving = {path for path, content in updates.items() if content is not contents.Content.ZERO}
    return Leaves(*flow.needed_and_trained(), moving)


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
    for tree in (jax.tree.map(lambda x: [x, x], shapes), (*shapes, shapes[1])):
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

    def refuse_what_layers_would_share(self, kept_once: list[Slot]) -> None:
        """`kept_once` are the arrays of the state that serve all layers."""
        for scalar in kept_once:
            for slot in self._reaching("state", scalar.path)[0]:
                if slot.tree in ("grads", "params") and slot.path[0] == _LAYERS:
                    _refuse_combined(slot.path)
        # Each layer gets keys of its own in place of these.
        extra_args = [x for x in self._inputs if x.tree == "extra_args"]
        keys = {x[:2] for x in kept_once + extra_args if is_key(x.value)}
        for path, (slots, is_random) in self._reaching_update.items():
            if is_random and path[0] == _LAYERS and keys.isdisjoint(x[:2] for x in slots):
                raise ValueError(
                    f"`tx` would draw the same random numbers for each layer of '{name_of(path)}'. "
                    "Let it draw them from one `jax.random.key`, which it keeps in its state or "
                    "takes as an extra argument."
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
