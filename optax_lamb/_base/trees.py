"""The parameters by name, and other trees lined up with them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_lamb._math.array_types import (
    dtype_of,
    dtype_or_none,
    is_array,
    is_complex,
    is_half,
    is_key,
    is_quantized,
    is_trainable,
)
from optax_lamb._tree import boxes
from optax_lamb._tree.paths import (
    Path,
    Tree,
    distinct_names,
    is_absent,
    name_of,
    prefixes,
    with_paths,
)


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
        self, updates: Mapping[str, Array], grads: Tree, half_dtype: np.dtype | None
    ) -> Tree:
        """The tree of `updates`, in which each leaf that has none gets one that changes nothing.

        For a half-precision leaf that is a zero of `half_dtype`, or of its own dtype if None.
        """

        def no_change(path: Path, leaf: Any) -> Array | _KeepKey | None:
            if not is_array(leaf):
                return None
            if is_key(leaf):
                # Equinox gives a key the gradient None, and expects None as its update too.
                return None if dict(with_paths(grads)).get(path) is None else _KEEP_KEY
            return jnp.zeros_like(leaf, half_dtype if is_half(leaf) else None)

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
        return boxes.without_empty_variables(self.unflatten(values))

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
