"""Finds out what a transform does to the updates that it is given, by tracing it.

A *follower* is a transform that comes after one of our optimizers in a chain. It may log the
updates, or freeze leaves or single elements. Anything else changes them.
"""

import enum
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from optax_lamb._engine.programs import facts_of_results
from optax_lamb._math.array_types import is_half, is_traced
from optax_lamb._tree import Params, Path, Tree
from optax_lamb._tree.paths import with_paths

Update = Callable[..., tuple[Tree, Tree]]  # The `update` of a transform.


class _Content(enum.IntEnum):
    """What an array of the follower's program holds. A choice among several has the highest."""

    MASK = 0  # Only 0s and 1s.
    UNRELATED = 1  # Other values that do not depend on the updates.
    UPDATE = 2  # The updates, of which some may have been replaced by unrelated values.
    CHANGED = 3  # Other values that depend on the updates.


# Each element of their result is an element of an operand.
_COPYING = {"broadcast_in_dim", "convert_element_type", "copy", "reshape", "select_n"}
_COPYING |= {"device_put", "pvary", "reshard", "sharding_constraint", "stop_gradient"}
# The results so far. Without them, each optimizer in a chain would trace all that follow it again,
# and so would each step that is not jitted.
_KNOWN: weakref.WeakKeyDictionary[Update, dict[Hashable, set[Path]]] = weakref.WeakKeyDictionary()


def changed_by(
    update: Update, state: Tree, params: Tree, extra_args: Mapping[str, Any]
) -> set[Path]:
    """The leaves whose updates the follower changes. It is empty if that cannot be traced."""
    tree = Params(params, allow_quantized=True)
    types = tuple((name, np.shape(x), is_half(x)) for name, x in tree.floats.items())
    try:
        known = _KNOWN.setdefault(update, {})
        if types not in known:
            known[types] = _trace(update, tree, (state, params, extra_args))
    except Exception:  # It may need values, to print them. A real fault shows in the real step.
        return set()
    return known[types]


def _trace(update: Update, tree: Params, arguments: Tree) -> set[Path]:
    # The state's arrays become inputs of the program. As constants, a factor that starts at 1
    # would pass for a mask.
    leaves, structure = jax.tree.flatten(arguments)
    arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array | np.ndarray)}
    paths: list[Path] = []

    def follow(updates: dict[str, jax.Array], arrays: dict[int, jax.Array]) -> list[jax.Array]:
        given = [arrays.get(i, x) for i, x in enumerate(leaves)]
        state, params, extra_args = jax.tree.unflatten(structure, given)
        result, _ = update(tree.complete_updates(updates, None, None), state, params, **extra_args)
        half = {path: x for path, x in with_paths(result) if path in wanted}
        paths.extend(half)
        return list(half.values())

    wanted = {tree.paths[name] for name, x in tree.floats.items() if is_half(x)}
    program = jax.make_jaxpr(follow)(tree.floats, arrays)
    inputs = [_Content.UPDATE] * len(tree.floats) + [_Content.UNRELATED] * len(arrays)
    results = zip(paths, _results_of(program, inputs), strict=True)
    return {path for path, content in results if content is _Content.CHANGED}


def _results_of(program: ClosedJaxpr | Jaxpr, inputs: Sequence[_Content]) -> list[_Content]:
    return facts_of_results(program, inputs, _of_constant, _apply)


def _apply(operation: JaxprEqn, inputs: list[_Content]) -> list[_Content]:
    name, options = operation.primitive.name, operation.params
    inputs = [
        _Content.MASK if content is _Content.UNRELATED and _is_boolean(x) else content
        for x, content in zip(operation.invars, inputs, strict=True)
    ]
    if name in ("jit", "pjit"):
        return _results_of(options["jaxpr"], inputs)
    if name == "cond":  # Its first input picks the branch.
        branches = [_results_of(branch, inputs[1:]) for branch in options["branches"]]
        return [max(inputs[0], *choices) for choices in zip(*branches, strict=True)]
    content = max(inputs, default=_Content.UNRELATED)
    if name not in _COPYING and not (name == "mul" and _Content.MASK in inputs):
        content = _Content.CHANGED if content >= _Content.UPDATE else _Content.UNRELATED
    return [content] * len(operation.outvars)


def _is_boolean(x: Any) -> bool:
    return getattr(x.aval, "dtype", None) == np.dtype(bool)


def _of_constant(value: Any) -> _Content:
    is_readable = not is_traced(value) and not jax.dtypes.issubdtype(
        jax.typeof(value).dtype, jax.dtypes.extended
    )
    is_mask = is_readable and np.isin(np.asarray(value), (0, 1)).all()
    return _Content.MASK if is_mask else _Content.UNRELATED
