"""Helps Flax NNX with the variables of a state that hold None.

A leaf with no residual has None in the state, and under NNX that None is in a copy of the
parameter's variable. These variables are part of NNX checkpoints, so they must stay. But three
users of them need different metadata:

- Code that maps over the state and the parameters together needs the parameter's metadata,
  unchanged, because metadata is part of a tree's structure.
- `nnx.get_named_sharding` needs no sharding and no `shape`, or it returns a sharding where the
  state has no array, and Orbax refuses to restore.
- `nnx.eval_shape`, under a mesh, needs a `shape` and a `dtype` on every variable.

NNX gives `init` the same arguments in all three cases, and has no hook between `init` and these
uses. So only the call stack can tell which one applies.
"""

import traceback
from typing import Any

import jax
import jax.numpy as jnp

from optax_lamb._tree.boxes import is_variable, read
from optax_lamb._tree.dtypes import is_traced
from optax_lamb._tree.paths import Tree

# The metadata by which a variable asks for a sharding. The last is its name in Flax 0.12.0.
_SHARDING_KEYS = ("out_sharding", "optimizer_sharding", "sharding_names")


def fit_for_caller(field: Tree) -> Tree:
    """Gives the empty variables in a new field the metadata that the caller of `init` needs."""

    def fit(variable: Any) -> Any:
        if not _is_empty(variable):
            return variable
        metadata = variable.get_metadata()
        if metadata.get("ref"):  # In ref mode the content must be a `jax.Ref`, and None cannot be.
            return None
        if _is_called_by_nnx("Optimizer.__init__"):
            variable = without_sharding_if_empty(variable)
        has_mesh = metadata.get("mesh") is not None or not jax.sharding.get_abstract_mesh().empty
        is_in_a_trace = is_traced(jnp.zeros(()))
        if has_mesh and is_in_a_trace and _is_called_by_nnx("Optimizer.__init__", "eval_shape"):
            # `nnx.eval_shape` puts an abstract array of this shape in the variable, and Orbax then
            # restores the None. An optimizer that is made under `jit` needs the shape too: that
            # trace may be reused by `nnx.eval_shape`, or be given shardings that come from there.
            rank = len(variable.get_metadata().get("out_sharding") or ())
            return variable.replace(None, shape=(0,) * max(1, rank), dtype=jnp.float32)
        return variable

    return jax.tree.map(fit, field, is_leaf=is_variable)


def without_sharding_if_empty(variable: Any) -> Any:
    if not _is_empty(variable):
        return variable
    cleared = {key: None for key in _SHARDING_KEYS if key in variable.get_metadata()}
    return variable.replace(None, **cleared)  # Flax 0.12.0 must be given the value too.


def _is_empty(leaf: object) -> bool:
    return is_variable(leaf) and read(leaf) is None


def _is_called_by_nnx(*public_names: str) -> bool:
    return any(
        frame.f_globals.get("__name__", "").startswith("flax.nnx")
        and frame.f_code.co_qualname in public_names
        for frame, _ in traceback.walk_stack(None)
    )
