"""The parameters by name, and other trees lined up with them.

Trees of different structure are matched by the paths of their leaves. Flax NNX keeps arrays in
*boxes*: its Variables, and `jax.Ref`. Flax is no dependency of this package, so a Variable is
recognised by its methods.
"""

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from optax_lamb._base.arrays import (
    dtype_of,
    dtype_or_none,
    is_16bit,
    is_array,
    is_complex,
    is_key,
    is_quantized,
    is_trainable,
)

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

    return [(keys(path), unboxed(leaf)) for path, leaf in pairs]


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


def is_variable(x: object) -> bool:
    # In NNX's hijax mode a variable is itself traced, and then its abstract value has the methods.
    return hasattr(type(x.aval if isinstance(x, jax.core.Tracer) else x), "get_metadata")


def unboxed(leaf: Any) -> Any:
    """The array in a box, or the leaf itself. In NNX's hijax and ref modes, boxes are leaves."""
    if is_variable(leaf):
        return leaf.get_value() if hasattr(leaf, "get_value") else leaf.value
    return leaf[...] if isinstance(leaf, jax.Ref) else leaf


def without_empty_variables(tree: Any) -> Any:
    """`tree` with a bare None in place of each variable that holds None.

    NNX, and the trainers that are built on it, expect every variable to hold an array.
    """
    return jax.tree.map(
        lambda x: None if is_variable(x) and unboxed(x) is None else x, tree, is_leaf=is_variable
    )


def refilled(tree: Any, values: list[Any]) -> Any:
    """`tree` with `values` as its leaves. Where a leaf was a box, the value gets a new box."""

    def write(leaf: Any, value: Any) -> Any:
        if is_variable(leaf):
            return leaf.copy(value)
        return jax.new_ref(value) if isinstance(leaf, jax.Ref) else value

    leaves, treedef = jax.tree.flatten(tree)
    return jax.tree.unflatten(treedef, [write(*x) for x in zip(leaves, values, strict=True)])


@jax.tree_util.register_static
class _KeepKey:
    """The update of a PRNG key, which has no zero that `optax.apply_updates` could add to it."""

    def __radd__(self, key: Array) -> Array:
        return key


_KEEP_KEY = _KeepKey()


class Params:
    """A tree of parameters, flattened into dictionaries by the names of its leaves.

    Attributes:
        leaves: Every leaf, whatever its type.
        floats: The leaves that can be trained.
        quantized: The floats of 8 bits or fewer, which cannot. They are refused unless the caller
            passes `allow_quantized`, as one that takes no step does.
        paths: The path of every leaf.
        absent: The paths at which the tree has None or an `optax.MaskedNode`.
    """

    def __init__(self, params: Tree, allow_quantized: bool = False) -> None:
        self._treedef = jax.tree.structure(params)
        pairs = with_paths(params)
        names = distinct_names([path for path, _ in pairs])
        self.absent = {path for path, leaf in pairs if is_absent(leaf)}
        self.paths = {names[path]: path for path, leaf in pairs if not is_absent(leaf)}
        self.leaves = {names[path]: leaf for path, leaf in pairs if not is_absent(leaf)}
        self.floats: dict[str, Array] = {k: x for k, x in self.leaves.items() if is_trainable(x)}
        self.quantized = {k: self.floats.pop(k) for k, x in self.leaves.items() if is_quantized(x)}
        if not allow_quantized:
            self.refuse_quantized(self.quantized)

    @property
    def floats_16bit(self) -> dict[str, Array]:
        return {name: x for name, x in self.floats.items() if is_16bit(x)}

    def refuse_quantized(self, names: Iterable[str]) -> None:
        """Raises for the first of these quantized leaves, if there is one."""
        for name in names:
            raise TypeError(
                f"Leaf '{name}' is {dtype_of(self.leaves[name])}. Keep it in 16 bits or more, or "
                "freeze it with `optax.selective_transform` around the whole optimizer."
            )

    def unflatten(self, values: Mapping[str, object]) -> Tree:
        """A tree like the parameters, with None for the names that `values` lacks."""
        return jax.tree.unflatten(self._treedef, map(values.get, self.leaves))

    def complete_updates(
        self, updates: Mapping[str, Array], grads: Tree, dtype_for_16bit: np.dtype | None
    ) -> Tree:
        """The tree of `updates`, in which each leaf that has none gets one that changes nothing.

        For a 16-bit leaf that is a zero of `dtype_for_16bit`, or of its own dtype if None.
        """

        def no_change(path: Path, leaf: Any) -> Array | _KeepKey | None:
            if not is_array(leaf):
                return None
            if is_key(leaf):
                # Equinox gives a key the gradient None, and expects None as its update too.
                return None if dict(with_paths(grads)).get(path) is None else _KEEP_KEY
            return jnp.zeros_like(leaf, dtype_for_16bit if is_16bit(leaf) else None)

        rest = {k: no_change(self.paths[k], x) for k, x in self.leaves.items() if k not in updates}
        return self.unflatten({**updates, **rest})

    def gradients(self, grads: Tree, what: str = "gradient", remedy: str = "") -> dict[str, Array]:
        """The gradient of each trainable leaf that has one. Errors call the tree `what`."""
        remedy = remedy or "Differentiate with respect to these parameters."
        found = self._line_up(grads, what, remedy)
        found = {name: found[name] for name in self.floats if name in found}
        for name, grad in found.items():
            leaf = self.floats[name]
            if not is_trainable(grad) or (is_complex(grad) and not is_complex(leaf)):
                raise TypeError(
                    f"The {what} of leaf '{name}' is {dtype_or_none(grad)}, but the leaf is "
                    f"{dtype_of(leaf)}. Cast it, or pass None to leave the leaf alone."
                )
        return found

    def new_field(self, values: Mapping[str, Array]) -> Tree:
        """A field of the state that is shaped like the parameters, with None for other leaves."""
        return without_empty_variables(self.unflatten(values))

    def read_field(
        self,
        field: Tree,
        field_name: str,
        dtype_for: Callable[[Array], np.dtype | None],
        describe: Callable[[np.dtype | None], str] = str,
    ) -> dict[str, Array]:
        """The arrays in a field of the state that is shaped like the parameters, checked.

        `dtype_for(param)` is the dtype that the field must have for a parameter, or None if it
        must have no array for it. `describe` words a dtype for the error.
        """
        remedy = (
            "Use the options, the parameters and the dtypes that the state was made with, or call "
            "`init`. `convert_state` carries a run over to others."
        )
        wanted = dict.fromkeys(self.leaves) | {k: dtype_for(x) for k, x in self.floats.items()}
        found = self._line_up(field, f"state's `{field_name}`", remedy)
        for name, dtype in wanted.items():
            kept = dtype_or_none(found.get(name))
            if str(kept) != str(dtype):  # As text, because NumPy takes None to equal float64.
                raise ValueError(
                    f"The state's `{field_name}` of leaf '{name}' is {describe(kept)}, but this "
                    f"optimizer keeps {describe(dtype)} for it. {remedy}"
                )
        return found

    def write_field(self, field: Tree, values: Mapping[str, Array | None]) -> Tree:
        """A field of the state with new values for some leaves.

        It keeps its own structure, which may have boxes that the parameters lack.
        """
        new = {self.paths[name]: x for name, x in values.items() if x is not None}
        filled = [new.get(path, old) for path, old in with_paths(field) if not is_absent(old)]
        return jax.tree.unflatten(jax.tree.structure(field), filled)

    def _line_up(self, other_tree: Tree, what: str, remedy: str) -> dict[str, Array]:
        """Names the leaves of another tree after the parameters that have the same paths.

        That tree may have None for a parameter or for a subtree of them. Any other missing leaf is
        an error, and so is an extra one or a wrong shape.
        """
        pairs = with_paths(other_tree)
        unclaimed = {path: leaf for path, leaf in pairs if not is_absent(leaf)}
        nones = {path for path, leaf in pairs if leaf is None}
        found = {k: unclaimed.pop(path) for k, path in self.paths.items() if path in unclaimed}
        for name, path in self.paths.items():
            if name not in found:
                if nones.isdisjoint(prefixes(path)):
                    raise ValueError(f"The {what} has no leaf '{name}'. {remedy}")
            elif name in self.floats and np.shape(found[name]) != np.shape(self.floats[name]):
                raise ValueError(
                    f"The {what} of leaf '{name}' has shape {np.shape(found[name])}, but the leaf "
                    f"has shape {np.shape(self.floats[name])}. {remedy}"
                )
        for path, other in unclaimed.items():
            # A model's integers and functions may remain where `params` has them filtered out.
            if is_trainable(other) or path not in self.absent:
                raise ValueError(f"The {what} has an extra leaf '{name_of(path)}'. {remedy}")
        return found
