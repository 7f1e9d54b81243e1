"""The paths and names of leaves, by which trees of different structure are matched."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import jax
import optax

from optax_lamb._tree import boxes

Tree = Any  # Any pytree: parameters, gradients, a mask or an optimizer's state.
Path = tuple[str, ...]  # The keys from the root of a tree to one of its nodes.


def is_absent(x: object) -> bool:
    """Whether `x` stands where a leaf was left out, by the user or by `optax.masked`."""
    return x is None or isinstance(x, optax.MaskedNode)


def with_paths(tree: Tree, is_leaf: Callable[[Any], bool] = is_absent) -> list[tuple[Path, Any]]:
    """Every leaf with its path, absent leaves included.

    Flax wraps parameters in boxes for `init` but not always for `update`. A box is a node whose
    only child is `.value`, so leaving that key out gives the same path both times.
    """
    pairs = jax.tree.leaves_with_path(tree, is_leaf=lambda x: is_absent(x) or is_leaf(x))
    leaves_below = collections.Counter(path[:n] for path, _ in pairs for n in range(len(path)))

    def keys(path: jax.tree_util.KeyPath) -> Path:
        if path[-1:] == (jax.tree_util.GetAttrKey("value"),) and leaves_below[path[:-1]] == 1:
            path = path[:-1]
        return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)

    return [(keys(path), boxes.read(leaf)) for path, leaf in pairs]


def prefixes(path: Path) -> list[Path]:
    """The paths of the root and of every node on the way to `path`, and `path` itself."""
    return [path[:depth] for depth in range(len(path) + 1)]


def name_of(path: Path) -> str:
    """A leaf's name in messages and in saved state. Slashes within a key are doubled."""
    return "/".join(key.replace("/", "//") for key in path) or "<root>"


def distinct_names(paths: Sequence[Path]) -> dict[Path, str]:
    """A name for each path, of which no two are equal.

    `name_of` spells two paths alike if a key is empty, or begins or ends with a slash. Names are
    saved in states, so the first such path keeps its name, and the later ones get a suffix.
    """
    names: dict[str, Path] = {}
    for path in sorted(paths):
        name = name_of(path)
        while name in names:
            name += "'"
        names[name] = path
    return {path: name for name, path in names.items()}
