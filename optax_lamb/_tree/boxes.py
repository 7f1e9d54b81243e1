"""The Variables that Flax NNX keeps arrays in, known by their methods alone."""

import traceback
from typing import Any

import jax
import jax.numpy as jnp

# The metadata by which a variable asks for a sharding. The last is its name in Flax 0.12.0.
_SHARDING_KEYS = ("out_sharding", "optimizer_sharding", "sharding_names")


def is_variable(x: Any) -> bool:
    # A traced variable in hijax mode has the methods of its type.
    return hasattr(type(x.aval if isinstance(x, jax.core.Tracer) else x), "get_metadata")


def read(leaf: Any) -> Any:
    """The array in a variable or a `jax.Ref`, which are leaves in hijax and ref mode."""
    if is_variable(leaf):
        return leaf.get_value() if hasattr(leaf, "get_value") else leaf.value
    return leaf[...] if isinstance(leaf, jax.Ref) else leaf


def refilled(tree: Any, values: list[Any]) -> Any:
    """`tree` with these leaves, in new variables where its own leaves are variables."""

    def write(leaf: Any, value: Any) -> Any:
        if is_variable(leaf):
            return leaf.copy(value)
        return jax.new_ref(value) if isinstance(leaf, jax.Ref) else value

    leaves, treedef = jax.tree.flatten(tree)
    return jax.tree.unflatten(treedef, [write(*x) for x in zip(leaves, values, strict=True)])


def boxed_like(state: Any, old: Any) -> Any:
    """`state` in the variables of an `nnx.Optimizer`, if the `old` one was."""
    kinds = {type(x).__name__ for x in jax.tree.leaves(old, is_leaf=is_variable)}
    if kinds.isdisjoint({"OptArray", "OptVariable"}):
        return state
    from flax.nnx.training.optimizer import to_opt_state

    return to_opt_state(jax.tree.map(_unsharded_if_empty, state, is_leaf=is_variable))


def for_nnx_optimizer(buffers: Any) -> Any:
    """Lets NNX take the variables that hold None, for the leaves with no buffer.

    They are part of its checkpoints, so they stay wherever Flax allows it.
    """

    def mend(box: Any) -> Any:
        if not _is_empty(box):
            return box
        metadata = box.get_metadata()
        if metadata.get("ref"):  # There is no Ref of None.
            return None
        # Other callers map over state and parameters together, which needs equal metadata.
        box = _unsharded_if_empty(box) if _is_called_by_nnx("Optimizer.__init__") else box
        has_mesh = metadata.get("mesh") is not None or not jax.sharding.get_abstract_mesh().empty
        is_traced = isinstance(jnp.zeros(()), jax.core.Tracer)
        if has_mesh and is_traced and _is_called_by_nnx("Optimizer.__init__", "eval_shape"):
            # Under a mesh, nnx.eval_shape asks every variable for these two, and puts an abstract
            # array in it. Orbax restores the None. A trace by `jit` needs them too: it may be
            # reused by nnx.eval_shape, or be given shardings that were worked out there.
            rank = len(box.get_metadata().get("out_sharding") or ())
            return box.replace(shape=(0,) * max(1, rank), dtype=jnp.float32)
        return box

    return jax.tree.map(mend, buffers, is_leaf=is_variable)


def _is_empty(box: Any) -> bool:
    return is_variable(box) and read(box) is None


def _unsharded_if_empty(box: Any) -> Any:
    """Or `nnx.get_named_sharding` would give a sharding where the state has no array."""
    if not _is_empty(box):
        return box
    return box.replace(**{key: None for key in _SHARDING_KEYS if key in box.get_metadata()})


def _is_called_by_nnx(*functions: str) -> bool:
    return any(
        frame.f_globals.get("__name__", "").startswith("flax.nnx")
        and frame.f_code.co_qualname in functions
        for frame, _ in traceback.walk_stack(None)
    )
