"""The parameters as a list of named leaves, and other trees lined up with that list."""

import collections
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from optax_lamb._checks import is_traced
from optax_lamb._rounding import HALF_DTYPES

Tree = Any
Path = tuple[str, ...]


def is_none(x: Any) -> bool:
    return x is None


def is_absent(x: Any) -> bool:
    return x is None or isinstance(x, optax.MaskedNode)


def dtype_of(leaf: Any) -> Any:
    """The dtype that JAX gives `leaf`, or None if it is no array."""
    if hasattr(leaf, "dtype") or isinstance(leaf, int | float | complex):
        return jax.typeof(leaf).dtype
    return None


def is_trainable(leaf: Any) -> bool:
    dtype = dtype_of(leaf)
    return dtype is not None and jnp.issubdtype(dtype, jnp.inexact)


def is_half(leaf: Any) -> bool:
    return is_trainable(leaf) and dtype_of(leaf) in HALF_DTYPES


def zeros_like(leaf: Any, dtype: Any) -> Array:
    """Zeros that are sharded like `leaf`, also under `jit` with automatic mesh axes."""
    if is_traced(leaf):  # Sharding spreads only along data flow. XLA folds this select later.
        return jnp.where(False, leaf.astype(dtype), jnp.zeros_like(leaf, dtype))
    return jnp.zeros_like(leaf, dtype)


def sharded_like(x: Array, model: Any) -> Array:
    """With explicit mesh axes, sharding is part of a type, and types must not change."""
    wanted = jax.typeof(model).sharding
    if jax.typeof(x).sharding.spec == wanted.spec or not wanted.mesh.explicit_axes:
        return x
    return jax.sharding.reshard(x, wanted)


def with_paths(tree: Tree, is_leaf: Callable[[Any], bool] = is_none) -> list[tuple[Path, Any]]:
    """Every leaf with its path, absent leaves (None and `optax.MaskedNode`) included.

    Flax boxes parameters in `init` but not always in `update`. A box is a node whose only child
    is `.value`; leaving that key out gives a leaf the same path both times.
    """
    pairs = jax.tree.leaves_with_path(tree, is_leaf=lambda x: is_absent(x) or is_leaf(x))
    below = collections.Counter(path[:depth] for path, _ in pairs for depth in range(len(path)))
    box = (jax.tree_util.GetAttrKey("value"),)

    def keys(path: Any) -> Path:
        path = path[:-1] if path[-1:] == box and below[path[:-1]] == 1 else path
        return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)

    return [(keys(path), leaf) for path, leaf in pairs]


def name_of(path: Path) -> str:
    """A leaf's name in messages and in saved state. Slashes within a key are doubled."""
    return "/".join(key.replace("/", "//") for key in path) or "<root>"


def find_states(state: Tree, kind: type) -> list[Any]:
    """The outermost nodes of type `kind`."""
    nodes = jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, kind))
    return [node for node in nodes if isinstance(node, kind)]


class Leaves:
    """A tree of parameters, flattened. Leaves that are not floating point have the value None."""

    def __init__(self, params: Tree) -> None:
        self.tree = params
        self._treedef: Any = jax.tree.structure(params)
        pairs = with_paths(params)
        self._absent = {path for path, leaf in pairs if is_absent(leaf)}
        self.paths = [path for path, leaf in pairs if not is_absent(leaf)]
        self.names = [name_of(path) for path in self.paths]
        self.raw = jax.tree.leaves(params)
        self.values: list[Any] = [leaf if is_trainable(leaf) else None for leaf in self.raw]
        for name, leaf in zip(self.names, self.values, strict=True):
            if leaf is not None and dtype_of(leaf).itemsize < 2:
                raise TypeError(f"Leaf '{name}' is {dtype_of(leaf)}. Keep it in 16 bits or more.")

    @classmethod
    def required(cls, params: Tree, updates: Tree) -> "Leaves":
        if params is None and jax.tree.leaves(updates):
            raise ValueError("`params` is missing. Call `update(grads, state, params)`.")
        return cls(params)

    def unflatten(self, values: Sequence[Any]) -> Tree:
        return self._treedef.unflatten(values)

    def gradients(self, updates: Tree, what: str = "gradient") -> list[Any]:
        """One array per leaf; None if it has no gradient or is not floating point."""
        found = self._line_up(updates, what, "Differentiate with respect to these parameters.")
        for name, leaf, grad in zip(self.names, self.values, found, strict=True):
            if leaf is None or grad is None:
                continue
            is_complex = [jnp.issubdtype(dtype_of(x), jnp.complexfloating) for x in (grad, leaf)]
            if not is_trainable(grad) or is_complex == [True, False]:
                raise TypeError(
                    f"The {what} of leaf '{name}' is {dtype_of(grad)}, but the leaf is "
                    f"{dtype_of(leaf)}. Cast it, or pass None to leave the leaf alone."
                )
        return [None if x is None else g for x, g in zip(self.values, found, strict=True)]

    def buffers(self, tree: Tree, field: str, dtype_for: Callable[[Any], Any]) -> list[Any]:
        """One array per leaf from a field of the state; None where `dtype_for` gives None."""
        remedy = "Call `init` on these parameters, or convert the state to what `init` returns."
        found = self._line_up(tree, f"state's `{field}`", remedy)
        for name, leaf, buffer in zip(self.names, self.values, found, strict=True):
            wanted = None if leaf is None else dtype_for(leaf)
            if str(dtype_of(buffer)) != str(wanted):
                raise ValueError(
                    f"The state's `{field}` of leaf '{name}' is {dtype_of(buffer)}, but this "
                    f"optimizer keeps {wanted} for it. {remedy}"
                )
        return found

    def _line_up(self, tree: Tree, what: str, remedy: str) -> list[Any]:
        pairs = with_paths(tree)
        given = {path: leaf for path, leaf in pairs if not is_absent(leaf)}
        absent = {path for path, leaf in pairs if leaf is None}
        found = [given.pop(path, None) for path in self.paths]
        for path, leaf, other in zip(self.paths, self.values, found, strict=True):
            if other is None and absent.isdisjoint(_prefixes(path)):
                raise ValueError(f"The {what} has no leaf '{name_of(path)}'. {remedy}")
            if other is not None and leaf is not None and np.shape(other) != np.shape(leaf):
                raise ValueError(
                    f"The {what} of leaf '{name_of(path)}' has shape {np.shape(other)}, but the "
                    f"leaf has shape {np.shape(leaf)}. {remedy}"
                )
        for path, other in given.items():
            if is_trainable(other) or path not in self._absent:
                raise ValueError(f"The {what} has an extra leaf '{name_of(path)}'. {remedy}")
        return found

    def spread(self, spec: Any, argument: str, is_leaf: Callable[[Any], bool] = is_none) -> list:
        """One value per leaf, from a tree, a prefix of it, or a function of the parameters."""
        if callable(spec) and all(map(callable, jax.tree.leaves(spec))):  # Modules are callable.
            spec = spec(self.tree)
        given = dict(with_paths(spec, is_leaf)) if self.paths else {}
        remedy = "Give it the structure of the parameters or of a prefix of them."
        known = {prefix for path in (*self.paths, *self._absent) for prefix in _prefixes(path)}
        for path in given:
            if path and path not in known and self._absent.isdisjoint(_prefixes(path)):
                raise ValueError(f"`{argument}` has an extra entry '{name_of(path)}'. {remedy}")
        values = []
        for path, leaf in zip(self.paths, self.values, strict=True):
            entries = [given[prefix] for prefix in _prefixes(path) if prefix in given]
            if leaf is not None and not entries:
                raise ValueError(f"`{argument}` has no entry for leaf '{name_of(path)}'. {remedy}")
            if leaf is not None and is_traced(entries[0]):
                raise TypeError(
                    f"`{argument}` is traced for leaf '{name_of(path)}', but must be static. "
                    f"Under optax.inject_hyperparams, add {argument!r} to `static_args`."
                )
            values.append(None if leaf is None else entries[0])
        return values

    def mask(self, spec: Any, argument: str) -> list[bool]:
        values = self.spread(True if spec is None else spec, argument)
        for name, leaf, value in zip(self.names, self.values, values, strict=True):
            if leaf is not None and (np.ndim(value) != 0 or np.asarray(value) not in (True, False)):
                raise TypeError(
                    f"`{argument}` must hold one True or False for leaf '{name}'; got {value!r}."
                )
        return [bool(value) for value in values]


def _prefixes(path: Path) -> list[Path]:
    return [path[:depth] for depth in range(len(path) + 1)]


def exclude_by_name(*patterns: str) -> Callable[[Tree], Tree]:
    """A mask that is False where a pattern matches a key of the leaf's path, and True elsewhere.

    Each pattern is a regular expression, searched for in each key, with case: `"norm"` matches
    `"final_norm"` but not `"LayerNorm_0"`, and `"^b$"` matches `"b"` alone. The `.value` of a
    Flax box is not a key.

    >>> params = {"dense": {"kernel": 1.0, "bias": 0.0}, "final_norm": {"scale": 1.0}}
    >>> optax_lamb.exclude_by_name("bias", "norm")(params)
    {'dense': {'bias': False, 'kernel': True}, 'final_norm': {'scale': False}}
    """
    try:
        compiled = [re.compile(pattern) for pattern in patterns]
    except (re.error, TypeError) as error:
        raise ValueError(
            f"`patterns` must be regular expressions, one per argument; got {patterns}: {error}"
        ) from None

    def mask(params: Tree) -> Tree:
        leaves = Leaves(params)
        return leaves.unflatten(
            [not any(p.search(key) for p in compiled for key in path) for path in leaves.paths]
        )

    return mask
