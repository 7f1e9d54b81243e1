"""Which inputs a result depends on, and so whether an optimizer can step one layer at a time."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import optax

from optax_lamb._format import TrustRatioState
from optax_lamb._precision import fingerprints
from optax_lamb._precision.fingerprints import Fingerprint
from optax_lamb._state.entries import describe_by_field
from optax_lamb._tree import Params, Path, Tree
from optax_lamb._tree.paths import name_of

_RATIO_LOG = "log"  # It holds the ratios of all leaves, but no step reads it.


def sources(function: Callable[..., list[Any]], arrays: list[Any]) -> list[set[int]]:
    """For each result of `function(arrays)`, the places of the arrays that it depends on."""
    inputs = [Fingerprint(0, frozenset([place])) for place in range(len(arrays))]
    results = fingerprints.of_results(jax.make_jaxpr(function)(arrays), inputs)
    return [{x for x in result.operations if isinstance(x, int)} for result in results]


def trained_leaves(tx: optax.GradientTransformation, shapes: Tree) -> set[Path]:
    """The leaves whose gradients `tx` reads. Raises if the step of one leaf depends on another."""
    # With each leaf twice, a sum over all gradients shows even if only one leaf is trained.
    doubled = jax.tree.map(lambda x: [x, x], shapes)
    try:
        with warnings.catch_warnings(action="ignore"):
            reads, mixed = _trace(tx, doubled)
        reads = {path[:-1] for path in reads}
        mixed = [path[:-1] for path in mixed]
    except Exception:  # It holds a tree of exactly the user's structure. A real fault shows again.
        reads, mixed = _trace(tx, shapes)
    if mixed:
        raise ValueError(
            f"`tx` needs all gradients at once: it combines leaf '{name_of(mixed[0])}' with "
            "others, and `layerwise` shows it one layer at a time. For a global clip, take that "
            "out of `tx` and pass `max_norm` to `layerwise`. For loss scaling, train in bfloat16, "
            "which needs none. Any other such transform needs the usual step."
        )
    # A path that ended in a Flax box's `.value` has kept that key, since it was no longer the last.
    return reads | {path[:-1] for path in reads if path[-1] == "value"}


def _trace(tx: optax.GradientTransformation, shapes: Tree) -> tuple[set[Path], list[Path]]:
    """The leaves whose gradients are read, and those that reach a result which is not their own."""
    paths = list(Params(shapes, allow_quantized=True).paths.values())
    known = set(paths)

    def owners_in(state: Tree) -> list[Any]:
        """For each array, the path of its leaf, None if it has none, or `_RATIO_LOG`."""
        return [
            _RATIO_LOG if x.kind is TrustRatioState else x.path if x.path in known else None
            for x in describe_by_field(state, shapes)
        ]

    state = jax.eval_shape(tx.init, shapes)
    arrays, structure = jax.tree.flatten((shapes, state, shapes))
    input_owners, result_owners = [*paths, *owners_in(state), *paths], list[Any]()

    def update(arrays: list[Any]) -> list[Any]:
        updates, state = tx.update(*jax.tree.unflatten(structure, arrays))
        result_owners.extend(Params(updates, allow_quantized=True).paths.values())
        result_owners.extend(owners_in(state))
        return jax.tree.leaves((updates, state))

    reads, mixed = set[Path](), set[Any]()
    for places, owner in zip(sources(update, arrays), result_owners, strict=True):
        if owner != _RATIO_LOG:
            reads |= {paths[place] for place in places if place < len(paths)}
            mixed |= {input_owners[place] for place in places} - {owner, None, _RATIO_LOG}
    return reads, sorted(mixed)
