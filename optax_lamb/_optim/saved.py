"""Comparing a saved state with the target of a restore.

A checkpoint's metadata has no classes, so the parts of a state are known here by their fields.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_lamb._optim.master import describe_residual
from optax_lamb._tree import Tree
from optax_lamb._tree.paths import Path, is_absent, name_of, with_paths

# The fields whose dtype an option sets, and a field that always stands beside each.
_BESIDE = {"residual": "rounding_step"} | dict.fromkeys(["mu", "nu", "moments", "trace"], "count")


def check_saved_state(saved: Tree, target: Tree) -> None:
    """Raises a `ValueError` unless a checkpoint holds the very arrays that `target` asks for.

    Call it before a restore. Orbax casts what it reads to the target's dtypes, and skips what the
    target has None for, so it would misread a state from another mode without a word.

    Args:
        saved: A tree of things with a shape and a dtype. With Orbax, it is
            `checkpointer.metadata(path).item_metadata` or `manager.item_metadata(step)`.
        target: What will be restored into, as arrays or shapes. Leaves are matched by their paths,
            so it may hold the parameters and anything else that was saved with the state.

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
    for path in sorted(both, key=lambda path: _field(path, both) is None):
        found, wanted = old.get(path), new.get(path)
        if found is not None and wanted is not None and _fits(found, wanted):
            continue
        field = _field(path, both)
        if field in ("mu", "nu", "moments"):
            found, wanted = (_moment_at(path, field, x) for x in (old, new))
        name = name_of(path)
        if _shape(found) != _shape(wanted) and None not in (_shape(found), _shape(wanted)):
            raise ValueError(
                f"'{name}' was saved with shape {_shape(found)}, but the target has shape "
                f"{_shape(wanted)}. Build the target for the model that was saved."
            )
        raise ValueError(
            f"'{name}' was saved as {_describe(found, field)}, but the target has "
            f"{_describe(wanted, field)}. Restore with the model and the options that were saved; "
            "`convert_state` then carries the run over to other options."
        )


def _leaves(tree: Tree, argument: str) -> dict[Path, Any]:
    """The leaves by path, without the empty arrays that `nnx.eval_shape` shows in place of None."""
    leaves = {}
    for path, x in with_paths(tree):
        while path[-1:] == ("value",):  # A checkpoint has a key for the content of a Flax box.
            path = path[:-1]
        if not is_absent(x) and 0 not in (_shape(x) or ()):
            leaves[path] = x
    if all(_shape(x) is None for x in leaves.values()):
        raise TypeError(
            f"`{argument}` holds nothing with a shape and a dtype; got a {type(tree).__name__}. "
            "With Orbax, pass `checkpointer.metadata(path).item_metadata, target`."
        )
    return leaves


def _shape(x: Any) -> tuple[int, ...] | None:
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


def _field(path: Path, leaves: dict[Path, Any]) -> str | None:
    """The field of an optimizer's state that `path` lies in, if an option sets its dtype."""
    fields = (k for i, k in enumerate(path) if k in _BESIDE and (*path[:i], _BESIDE[k]) in leaves)
    return next(fields, None)


def _moment_at(path: Path, field: str, leaves: dict[Path, Any]) -> Any:
    """The array at `path`, or else the one that holds that moment in the other layout."""
    at, other = path.index(field), "mu" if field == "moments" else "moments"
    return leaves.get(path, leaves.get((*path[:at], other, *path[at + 1 :])))


def _describe(x: Any, field: str | None) -> str:
    dtype = None if _shape(x) is None else np.dtype(x.dtype)
    if field == "residual":
        return describe_residual(dtype, "master_weights")
    if dtype is None or field is None:
        return str(dtype or (None if x is None else type(x).__name__))
    option = "momentum_dtype" if field == "trace" else "moment_dtype"
    return f"{dtype} ({option}={'packed' if dtype == np.uint16 else dtype.name!r})"
