"""Options that have a value for each leaf: masks, `layer_axes` and `axis_name`."""

import contextlib
import functools
import re
import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from types import UnionType
from typing import Any, NamedTuple

import jax
import numpy as np

from optax_lamb._base.arrays import dtype_of, is_traced, varying_axes
from optax_lamb._base.trees import Params, Path, Tree, name_of, prefixes, with_paths
from optax_lamb._base.xla_hints import TRACING_FOR_ANALYSIS

# A tree like the parameters, a prefix of that tree, or a function of them that returns either.
PerLeaf = Tree | Callable[[Tree], Tree]

# The path, the shape and the dtype of each.
_Leaves16Bit = frozenset[tuple[Path, tuple[int, ...], np.dtype]]
# Unlike a context variable of Python's, this one makes `jit` trace again when its value changes.
_USERS_16BIT_LEAVES = jax.make_user_context(frozenset())


class Layout(NamedTuple):
    """Says which elements of a leaf share a norm."""

    shape: tuple[int, ...]
    layer_axes: tuple[int, ...]  # Each index along these axes has a norm of its own.
    axis_names: tuple[Hashable, ...]  # The axes of `shard_map` or `pmap` that split the leaf.

    @property
    def summed_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.shape)) if axis not in self.layer_axes)


def showing_dtypes(tree: Params) -> AbstractContextManager[None]:
    """Within this block, a mask that is a function sees leaves with the dtypes of `tree`.

    `with_master_weights` hands its inner optimizer float32 masters, but a mask that picks leaves by
    their dtype means those of the user.
    """
    leaves = {(tree.paths[k], np.shape(x), dtype_of(x)) for k, x in tree.floats_16bit.items()}
    return _USERS_16BIT_LEAVES(_first_seen(_USERS_16BIT_LEAVES.value | leaves))


@functools.lru_cache
def _first_seen(leaves: _Leaves16Bit) -> _Leaves16Bit:
    """One object for all equal sets. Each call of a `jit` would otherwise compare them in full."""
    return leaves


def mask(tree: Params, option: PerLeaf, argument: str) -> dict[str, bool]:
    """True or False for each trainable leaf. None is True everywhere."""
    values = _value_for_each_leaf(tree, True if option is None else option, argument)
    for name, value in values.items():
        if np.ndim(value) != 0 or np.asarray(value) not in (True, False):
            raise TypeError(
                f"`{argument}` must hold one True or False for leaf '{name}'; got {value!r}."
            )
    return {name: bool(value) for name, value in values.items()}


def layouts(tree: Params, layer_axes: PerLeaf, axis_name: PerLeaf) -> dict[str, Layout]:
    """The layout of each trainable leaf."""
    if axis_name is None:
        _refuse_shards(tree)
    axes = _value_for_each_leaf(tree, layer_axes, "layer_axes", tuple_of=int | np.integer)
    names = _value_for_each_leaf(tree, axis_name, "axis_name", tuple_of=str)
    is_tracked, found = functools.cache(is_tracked_axis), {}
    for leaf, x in tree.floats.items():
        # A leaf that is known to be replicated along an axis must not be summed over it.
        split = (n for n in as_tuple(names[leaf]) if n in varying_axes(x) or not is_tracked(n))
        layers = _checked_axes(as_tuple(axes[leaf]), leaf, np.shape(x))
        found[leaf] = Layout(np.shape(x), layers, tuple(split))
    return found


def _refuse_shards(tree: Params) -> None:
    """Shards may be pieces of one array or separate models, and only the user knows which."""
    split = {
        name: axes
        for name, x in tree.floats.items()
        if (axes := [axis for axis in varying_axes(x) if jax.lax.axis_size(axis) > 1])
    }
    if split:
        names = tuple(sorted({axis for axes in split.values() for axis in axes}, key=str))
        raise ValueError(
            f"Leaf '{next(iter(split))}' differs between the shards of `shard_map`, and "
            f"`axis_name` is not set. Pass `axis_name={names}` to take the shards together, as "
            "`jit` does, or `axis_name=()` to take each one apart."
        )


def _value_for_each_leaf(
    tree: Params, option: PerLeaf, argument: str, tuple_of: type | UnionType | None = None
) -> dict[str, Any]:
    """Spreads an option over the trainable leaves.

    A tuple whose items all have the type `tuple_of` is one value, not a subtree.
    """

    def is_one_value(x: object) -> bool:
        return tuple_of is not None and type(x) is tuple and all(isinstance(y, tuple_of) for y in x)

    # A mask that is an Equinox module is callable too, but its leaves are not.
    if callable(option) and all(map(callable, jax.tree.leaves(option))):
        option = option(_in_users_dtypes(tree))
    given = dict(with_paths(option, is_one_value)) if tree.paths else {}
    remedy = "Give it the structure of the parameters or of a prefix of them."
    known = {x for path in (*tree.paths.values(), *tree.absent) for x in prefixes(path)}
    for path in given:
        if path and path not in known and tree.absent.isdisjoint(prefixes(path)):
            raise ValueError(f"`{argument}` has an extra entry '{name_of(path)}'. {remedy}")
    values = {}
    for name in tree.floats:
        entries = [given[prefix] for prefix in prefixes(tree.paths[name]) if prefix in given]
        if not entries:
            raise ValueError(f"`{argument}` has no entry for leaf '{name}'. {remedy}")
        if is_traced(entries[0]):
            raise TypeError(
                f"`{argument}` is traced for leaf '{name}', but must be static. "
                f"Under optax.inject_hyperparams, add {argument!r} to `static_args`."
            )
        values[name] = entries[0]
    return values


def _in_users_dtypes(tree: Params) -> Tree:
    """The parameters. A leaf whose shape a wrapper has changed is no longer the user's."""
    dtypes = {(path, shape): dtype for path, shape, dtype in _USERS_16BIT_LEAVES.value}
    cast = {
        name: x.update(dtype=dtype) if isinstance(x, jax.ShapeDtypeStruct) else x.astype(dtype)
        for name, x in tree.floats.items()
        if (dtype := dtypes.get((tree.paths[name], np.shape(x)))) is not None
    }
    return tree.unflatten(tree.leaves | cast)


def as_tuple(x: Any) -> tuple[Any, ...]:
    return () if x is None else x if isinstance(x, tuple) else (x,)


def is_tracked_axis(axis_name: Hashable) -> bool:
    """Whether JAX records which arrays vary along this axis. Under `pmap` it does not."""
    try:
        return axis_name in varying_axes(jax.lax.axis_index(axis_name))
    except NameError:
        if TRACING_FOR_ANALYSIS.value:  # Outside its `shard_map`, a step has only whole leaves.
            return True
        raise ValueError(
            f"`axis_name` {axis_name!r} is not an axis of an enclosing shard_map or pmap. "
            "Under plain jit, leave `axis_name` out."
        ) from None


def _checked_axes(axes: tuple[int, ...], name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The axes, counted from the front and in order."""
    rank = len(shape)
    valid = {int(a) % rank for a in axes if np.asarray(a).dtype.kind == "i" and -rank <= a < rank}
    if len(valid) != len(axes):
        raise ValueError(
            f"`layer_axes` gives {axes} for leaf '{name}' of shape {shape}. Give distinct integer "
            "axes within its rank, or None for a leaf that is one layer."
        )
    return tuple(sorted(valid))


def exclude_by_name(*patterns: str) -> Callable[[Tree], Tree]:
    """A mask that is False where a pattern matches a leaf's path, and True elsewhere.

    Each pattern is a regular expression, searched for, with case, in each key and in the keys
    joined with `/`. So `"^scale$"` matches the scale of every Flax norm, and `"head/bias"` one
    bias. The `.value` of a Flax box is not a key.

    The mask warns if no pattern matches any leaf, and if a pattern misses a leaf only by letter
    case or underscores, as `"layer_norm"` misses `"LayerNorm_0"`.

    Examples:
        >>> params = {"dense": {"kernel": 1.0, "bias": 0.0}, "LayerNorm_0": {"scale": 1.0}}
        >>> optax_lamb.exclude_by_name("^bias$", "^scale$")(params)
        {'LayerNorm_0': {'scale': False}, 'dense': {'bias': False, 'kernel': True}}
    """
    try:
        compiled = [re.compile(pattern) for pattern in patterns]
    except (re.error, TypeError) as error:
        raise ValueError(
            f"`patterns` must be regular expressions, one per argument; got {patterns}: {error}"
        ) from None

    def mask(params: Tree) -> Tree:
        tree = Params(params, allow_quantized=True)
        kept = {k: not any(_matches(p, path) for p in compiled) for k, path in tree.paths.items()}
        missed = [path for name, path in tree.paths.items() if kept[name]]
        has_warned = _warn_of_near_misses(compiled, missed)
        # A match in another group of `optax.partition` counts: absent leaves still have paths.
        matches_any = any(_matches(p, path) for p in compiled for path, _ in with_paths(params))
        if compiled and missed and not matches_any and not has_warned:
            warnings.warn(
                f"`exclude_by_name` excludes nothing: none of {patterns} matches a leaf. Write "
                f"patterns for these: {_listed(missed)}.",
                stacklevel=2,
            )
        return tree.unflatten(kept)

    return mask


def _matches(pattern: re.Pattern[str], path: Path) -> bool:
    return any(pattern.search(text) for text in (*path, "/".join(path)))


def _warn_of_near_misses(patterns: Sequence[re.Pattern[str]], missed: Sequence[Path]) -> bool:
    """Warns if a pattern would match a path but for case or underscores, and says if it did."""
    warned = False
    for pattern in patterns:
        loose = re.compile(pattern.pattern, pattern.flags | re.IGNORECASE)
        with contextlib.suppress(re.error):  # Without its underscores, "_+" is no valid pattern.
            loose = re.compile(re.sub(r"\\?_", "", pattern.pattern) or "_", loose.flags)
        near = [path for path in missed if _matches(loose, tuple(x.replace("_", "") for x in path))]
        if near:
            warned = True
            warnings.warn(
                f"`exclude_by_name` pattern {pattern.pattern!r} misses {_listed(near)} only by "
                "letter case or underscores. To exclude them, spell it as they are, or start it "
                "with (?i) to ignore case.",
                stacklevel=3,
            )
    return warned


def _listed(paths: Sequence[Path], most: int = 8) -> str:
    names = ", ".join(repr("/".join(path)) for path in paths[:most])
    return names if len(paths) <= most else f"{names} and {len(paths) - most} more"
