"""The parameters by name, and other trees lined up with them."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_lamb._tree.checks import is_traced
from optax_lamb._tree.leaf import (
    Layout,
    dtype_of,
    is_half,
    is_quantized,
    is_trainable,
    varying_axes,
)
from optax_lamb._tree.paths import Path, Tree, distinct_names, is_absent, name_of, with_paths

_USERS_LEAVES: ContextVar[dict[Path, Any] | None] = ContextVar("users_leaves", default=None)


@jax.tree_util.register_static
class _NoChange:
    """The update of a PRNG key, which has no zero that `optax.apply_updates` could add."""

    def __radd__(self, key: Any) -> Any:
        return key


_NO_CHANGE = _NoChange()


class Params:
    """A flattened tree. `leaves` has every leaf by name, and `floats` those that can be trained.

    A quantized leaf is refused, unless the caller takes no step and so has `allow_quantized`.
    """

    def __init__(self, params: Tree, allow_quantized: bool = False) -> None:
        self._treedef: Any = jax.tree.structure(params)
        pairs = with_paths(params)
        names = distinct_names([path for path, _ in pairs])
        self._absent = {path for path, leaf in pairs if is_absent(leaf)}
        self.paths = {names[path]: path for path, leaf in pairs if not is_absent(leaf)}
        self.leaves = {names[path]: leaf for path, leaf in pairs if not is_absent(leaf)}
        self.floats: dict[str, Array] = {k: x for k, x in self.leaves.items() if is_trainable(x)}
        self.quantized = {k: self.floats.pop(k) for k, x in self.leaves.items() if is_quantized(x)}
        if not allow_quantized:
            self.refuse_quantized(self.quantized)

    def refuse_quantized(self, names: Iterable[str]) -> None:
        for name in names:
            raise TypeError(
                f"Leaf '{name}' is {dtype_of(self.leaves[name])}. Keep it in 16 bits or more, or "
                "freeze it with `optax.selective_transform` around the whole optimizer."
            )

    def unflatten(self, values: Mapping[str, Any]) -> Tree:
        """A tree like the parameters, with None for the names that `values` lacks."""
        return self._treedef.unflatten(map(values.get, self.leaves))

    def all_updates(self, grads: Tree, steps: dict[str, Array], half_dtype: Any) -> Tree:
        """The tree of `steps`, with an update that changes nothing for each leaf that has none."""

        def no_update(path: Path, leaf: Any) -> Any:
            dtype = dtype_of(leaf)
            if dtype is None:
                return None
            if jnp.issubdtype(dtype, jax.dtypes.prng_key):
                # Equinox marks such leaves with None in gradients, and expects the same in updates.
                return None if dict(with_paths(grads)).get(path) is None else _NO_CHANGE
            return jnp.zeros_like(leaf, half_dtype if is_half(leaf) else None)

        rest = {k: no_update(self.paths[k], x) for k, x in self.leaves.items() if k not in steps}
        return self.unflatten(steps | rest)

    def refill(self, field: Tree, values: Mapping[str, Array | None]) -> Tree:
        """A field of the state with these values, in the very structure that it has."""
        new = {self.paths[name]: x for name, x in values.items() if x is not None}
        filled = [new.get(path, old) for path, old in with_paths(field) if not is_absent(old)]
        return jax.tree.unflatten(jax.tree.structure(field), filled)

    @contextlib.contextmanager
    def shown_to_masks(self) -> Iterator[None]:
        """Within this, mask functions get these leaves, not the masters that stand in for them."""
        own = {path: self.leaves[name] for name, path in self.paths.items()}
        token = _USERS_LEAVES.set(own | (_USERS_LEAVES.get() or {}))
        try:
            yield
        finally:
            _USERS_LEAVES.reset(token)

    def _users_leaf(self, name: str) -> Any:
        """The leaf as the user holds it: within `shown_to_masks`, ours may be its master."""
        own = self.leaves[name]
        users = (_USERS_LEAVES.get() or {}).get(self.paths[name], own)
        return users if np.shape(users) == np.shape(own) else own

    def gradients(
        self, updates: Tree, what: str = "gradient", remedy: str = ""
    ) -> dict[str, Array]:
        """For the floating-point leaves that have one."""
        remedy = remedy or "Differentiate with respect to these parameters."
        found = self._line_up(with_paths(updates), what, remedy)
        grads = {name: found[name] for name in self.floats if name in found}
        for name, grad in grads.items():
            leaf = self.floats[name]
            is_complex = [jnp.issubdtype(dtype_of(x), jnp.complexfloating) for x in (grad, leaf)]
            if not is_trainable(grad) or is_complex == [True, False]:
                raise TypeError(
                    f"The {what} of leaf '{name}' is {dtype_of(grad)}, but the leaf is "
                    f"{dtype_of(leaf)}. Cast it, or pass None to leave the leaf alone."
                )
        return grads

    def buffers(
        self,
        tree: Tree,
        field: str,
        dtype_for: Callable[[Array], np.dtype | None],
        describe: Callable[[Any], str] = str,
    ) -> dict[str, Array]:
        """From a field of the state, for the leaves that `dtype_for` gives a dtype."""
        remedy = (
            "Use the options and the parameters that the state was made with, or call `init`. "
            "`convert_state` carries a run over to other options."
        )
        wanted = dict.fromkeys(self.leaves) | {k: dtype_for(x) for k, x in self.floats.items()}
        unused = {self.paths[name] for name, dtype in wanted.items() if dtype is None}
        # nnx.eval_shape leaves an empty array where the state has None.
        pairs = [
            (path, None if path in unused and 0 in np.shape(x) else x)
            for path, x in with_paths(tree)
        ]
        found = self._line_up(pairs, f"state's `{field}`", remedy)
        for name, dtype in wanted.items():
            if str(kept := dtype_of(found.get(name))) != str(dtype):
                raise ValueError(
                    f"The state's `{field}` of leaf '{name}' is {describe(kept)}, but this "
                    f"optimizer keeps {describe(dtype)} for it. {remedy}"
                )
        return found

    def _line_up(self, pairs: list[tuple[Path, Any]], what: str, remedy: str) -> dict[str, Any]:
        given = {path: leaf for path, leaf in pairs if not is_absent(leaf)}
        absent = {path for path, leaf in pairs if leaf is None}
        found = {name: given.pop(path) for name, path in self.paths.items() if path in given}
        for name, path in self.paths.items():
            if name not in found:
                if absent.isdisjoint(_prefixes(path)):
                    raise ValueError(f"The {what} has no leaf '{name}'. {remedy}")
            elif name in self.floats and np.shape(found[name]) != np.shape(self.floats[name]):
                raise ValueError(
                    f"The {what} of leaf '{name}' has shape {np.shape(found[name])}, but the leaf "
                    f"has shape {np.shape(self.floats[name])}. {remedy}"
                )
        for path, other in given.items():
            if is_trainable(other) or path not in self._absent:
                raise ValueError(f"The {what} has an extra leaf '{name_of(path)}'. {remedy}")
        return found

    def _spread(self, spec: Any, argument: str, item: Any = None) -> dict[str, Any]:
        """A value for each floating-point leaf, from a tree, a prefix of it, or a function."""

        def is_one_value(x: Any) -> bool:
            return item is not None and type(x) is tuple and all(isinstance(y, item) for y in x)

        if callable(spec) and all(map(callable, jax.tree.leaves(spec))):  # Modules are callable.
            spec = spec(self.unflatten({name: self._users_leaf(name) for name in self.leaves}))
        given = dict(with_paths(spec, is_one_value)) if self.paths else {}
        remedy = "Give it the structure of the parameters or of a prefix of them."
        known = {x for path in (*self.paths.values(), *self._absent) for x in _prefixes(path)}
        for path in given:
            if path and path not in known and self._absent.isdisjoint(_prefixes(path)):
                raise ValueError(f"`{argument}` has an extra entry '{name_of(path)}'. {remedy}")
        values = {}
        for name in self.floats:
            entries = [given[prefix] for prefix in _prefixes(self.paths[name]) if prefix in given]
            if not entries:
                raise ValueError(f"`{argument}` has no entry for leaf '{name}'. {remedy}")
            if is_traced(entries[0]):
                raise TypeError(
                    f"`{argument}` is traced for leaf '{name}', but must be static. "
                    f"Under optax.inject_hyperparams, add {argument!r} to `static_args`."
                )
            values[name] = entries[0]
        return values

    def mask(self, spec: Any, argument: str) -> dict[str, bool]:
        values = self._spread(True if spec is None else spec, argument)
        for name, value in values.items():
            if np.ndim(value) != 0 or np.asarray(value) not in (True, False):
                raise TypeError(
                    f"`{argument}` must hold one True or False for leaf '{name}'; got {value!r}."
                )
        return {name: bool(value) for name, value in values.items()}

    def layouts(self, layer_axes: Any, axis_name: Any) -> dict[str, Layout]:
        axes = self._spread(layer_axes, "layer_axes", int | np.integer)
        mapped = self._spread(axis_name, "axis_name", str)
        is_tracked, found = functools.cache(_is_tracked), {}
        for k, x in self.floats.items():
            split = (n for n in _as_tuple(mapped[k]) if n in varying_axes(x) or not is_tracked(n))
            layers = _checked_axes(_as_tuple(axes[k]), k, np.shape(x))
            found[k] = Layout(np.shape(x), layers, tuple(split))
        return found


def _prefixes(path: Path) -> list[Path]:
    return [path[:depth] for depth in range(len(path) + 1)]


def _as_tuple(x: Any) -> tuple[Any, ...]:
    return () if x is None else x if isinstance(x, tuple) else (x,)


def _is_tracked(axis_name: Any) -> bool:
    """Whether types say which arrays vary over this axis. Under `pmap` they do not."""
    try:
        return axis_name in varying_axes(jax.lax.axis_index(axis_name))
    except NameError:
        raise ValueError(
            f"`axis_name` {axis_name!r} is not an axis of an enclosing shard_map or pmap. "
            "Under plain jit, leave `axis_name` out."
        ) from None


def _checked_axes(axes: tuple[Any, ...], name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    rank = len(shape)
    valid = {int(a) % rank for a in axes if np.asarray(a).dtype.kind == "i" and -rank <= a < rank}
    if len(valid) != len(axes):
        raise ValueError(
            f"`layer_axes` gives {axes} for leaf '{name}' of shape {shape}. Give distinct integer "
            "axes within its rank, or None for a leaf that is one layer."
        )
    return tuple(sorted(valid))
