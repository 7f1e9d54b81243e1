"""Comparing a saved state with the target of a restore.

A checkpoint's metadata has no classes, so the sub-states of a state are known here by their fields.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_lamb._base.trees import Path, Tree, is_absent, name_of, with_paths
from optax_lamb._storage import registry
from optax_lamb._storage.registry import buffer_codec_of, buffer_fields

_Leaves = dict[Path, Any]  # Arrays, their metadata, or whatever else was saved.


def check_saved_state(saved: Tree, target: Tree) -> None:
    """Raises a `ValueError` unless a checkpoint holds the very arrays that `target` asks for.

    Call it before a restore. Orbax casts what it reads to the target's dtypes, and skips what the
    target has None for, so it would misread a state from another mode without a word.

    Args:
        saved: A tree of things with a shape and a dtype. With Orbax, it is
            `checkpointer.metadata(path).item_metadata` or `manager.item_metadata(step)`. That
            manager needs `item_handlers`. Of a `Composite`, pass one item.
        target: What will be restored into, as arrays or shapes. Leaves are matched by their paths,
            so it may hold the parameters and anything else that was saved with the state.

    Examples:
        >>> params = {"w": jnp.ones(2, jnp.bfloat16)}
        >>> saved = optax_lamb.lamb(1e-3, master_weights="split8").init(params)
        >>> target = optax_lamb.lamb(1e-3).init(params)
        >>> optax_lamb.check_saved_state(saved, target)  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        ValueError: 'residual/w' was saved as int8 (master_weights='split8'), but the target has ...
    """
    old, new = _leaves(saved, "saved"), _leaves(target, "target")
    both = old | new
    # The optimizer's own arrays come first, because they tell which mode was saved.
    for path in sorted(both, key=lambda path: _codec_field(path, both) is None):
        found, wanted = old.get(path), new.get(path)
        if found is not None and wanted is not None and _fits(found, wanted):
            continue
        field = _codec_field(path, both)
        (found, found_in), (wanted, wanted_in) = (
            _in_any_layout(path, field, x) for x in (old, new)
        )
        name = name_of(path)
        if _shape(found) != _shape(wanted) and None not in (_shape(found), _shape(wanted)):
            raise ValueError(
                f"'{name}' was saved with shape {_shape(found)}, but the target has shape "
                f"{_shape(wanted)}. Build the target for the model that was saved."
            )
        raise ValueError(
            f"'{name}' was saved as {_describe(found, found_in)}, but the target has "
            f"{_describe(wanted, wanted_in)}. Restore with the model and the options that were "
            "saved; `convert_state` then carries the run over to other options."
        )


def _leaves(tree: Tree, argument: str) -> _Leaves:
    """The leaves by path. `argument` names the tree for the error."""
    if isinstance(tree, Mapping) and jax.tree_util.all_leaves([tree]):
        raise TypeError(
            f"`{argument}` is a {type(tree).__name__} of the items {list(tree)}. Check one item at "
            "a time: `check_saved_state(manager.item_metadata(step)[name], target_of_that_item)`."
        )
    leaves = {}
    for path, x in with_paths(tree):
        while path[-1:] == ("value",):  # A checkpoint has a key for the content of a Flax box.
            path = path[:-1]
        if not is_absent(x):
            leaves[path] = x
    if all(_shape(x) is None for x in leaves.values()):
        raise TypeError(
            f"`{argument}` holds nothing with a shape and a dtype; got a {type(tree).__name__}. "
            "With Orbax, pass `checkpointer.metadata(path).item_metadata, target`. A new "
            "`CheckpointManager` reads no metadata unless it is made with "
            "`item_handlers=ocp.StandardCheckpointHandler()`, or a dictionary of those by item."
        )
    return leaves


def _shape(x: object) -> tuple[int, ...] | None:
    """None for what is stored in a form of the checkpointer's choice: numbers, text and keys."""
    dtype, shape = getattr(x, "dtype", None), getattr(x, "shape", None)
    if dtype is None or shape is None or jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return None
    return tuple(shape)


def _fits(found: Any, wanted: Any) -> bool:
    if _shape(found) is None or _shape(wanted) is None:
        return True
    # A Python number is saved with 64 bits, and is an array of 32 after a jitted step.
    as_jax = np.dtype if _shape(found) else jax.dtypes.canonicalize_dtype
    return (_shape(found), as_jax(found.dtype)) == (_shape(wanted), as_jax(wanted.dtype))


def _codec_field(path: Path, leaves: _Leaves) -> str | None:
    """The field of an optimizer's state that `path` lies in, if a codec writes that field.

    A parameter could have the same name, so the field counts only if its step count is beside it.
    """
    count_beside = {"residual": "rounding_step"} | {x.name: "count" for x in buffer_fields()}
    for depth, key in enumerate(path):
        if key in count_beside and (*path[:depth], count_beside[key]) in leaves:
            return key
    return None


def _in_any_layout(path: Path, field: str | None, leaves: _Leaves) -> tuple[Any, str | None]:
    """The leaf at `path` and its field. A moment is also looked for in the other codecs' fields."""
    moments = [x.name for x in buffer_fields() if x.argument == "moment_dtype"]
    if path not in leaves and field in moments:
        depth = path.index(field)
        for other in moments:
            if (other_path := (*path[:depth], other, *path[depth + 1 :])) in leaves:
                return leaves[other_path], other
    return leaves.get(path), field


def _describe(x: Any, field_name: str | None) -> str:
    """The dtype of a leaf, and the option that gives it that dtype."""
    dtype = None if _shape(x) is None else np.dtype(x.dtype)
    if field_name == "residual":
        return registry.describe_residual(dtype, "master_weights")
    if dtype is None:
        return str(None if x is None else type(x).__name__)
    for field in buffer_fields():
        if field.name == field_name:
            codec = buffer_codec_of(field, dtype)
            return f"{dtype} ({field.argument}={codec.option if codec else dtype.name!r})"
    return str(dtype)
