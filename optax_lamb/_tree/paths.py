"""The paths and names of leaves, by which trees of different structure are matched."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import jax
import optax

from optax_lamb._tree import boxes

Tree = Any
Path = tuple[str, ...]


def is_absent(x: Any) -> bool:
    return x is None or isinstance(x, optax.MaskedNode)


def with_paths(tree: Tree, is_whole: Callable[[Any], bool] = is_absent) -> list[tuple[Path, Any]]:
    """Every leaf with its path, absent leaves (None and `optax.MaskedNode`) included.

    Flax boxes parameters in `init` but not always in `update`. A box is a node whose only child is
    `.value`, so leaving that key out gives one path both times.
    """
    pairs = jax.tree.leaves_with_path(tree, is_leaf=lambda x: is_absent(x) or is_whole(x))
    below = collections.Counter(path[:depth] for path, _ in pairs for depth in range(len(path)))
    box = (jax.tree_util.GetAttrKey("value"),)

    def keys(path: Any) -> Path:
        path = path[:-1] if path[-1:] == box and below[path[:-1]] == 1 else path
        return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)

    return [(keys(path), boxes.read(leaf)) for path, leaf in pairs]


def name_of(path: Path) -> str:
    """A leaf's name in messages and in saved state. Slashes within a key are doubled."""
    return "/".join(key.replace("/", "//") for key in path) or "<root>"


def distinct_names(paths: Sequence[Path]) -> dict[Path, str]:
    """Keys that are empty, or begin or end with a slash, can spell two paths alike. Names are
    saved, so only the later of those changes.
    """
    names: dict[str, Path] = {}
    for path in sorted(paths):
        name = name_of(path)
        while name in names:
            name += "'"
        names[name] = path
    return {path: name for name, path in names.items()}
