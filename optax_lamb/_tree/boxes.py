"""The Variables that Flax NNX keeps arrays in, known by their methods alone."""

import traceback
from typing import Any

import jax
import jax.numpy as jnp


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

    return to_opt_state(state)


def for_nnx_optimizer(buffers: Any) -> Any:
    """Lets NNX take the variables that hold None, for the leaves with no buffer.

    They are part of its checkpoints, so they stay wherever Flax allows it.
    """

    def mend(box: Any) -> Any:
        if not is_variable(box) or read(box) is not None:
            return box
        metadata = box.get_metadata()
        if metadata.get("ref"):  # There is no Ref of None.
            return None
        has_mesh = metadata.get("mesh") is not None or not jax.sharding.get_abstract_mesh().empty
        if has_mesh and _is_traced_for_nnx():
            # Under a mesh, nnx.eval_shape asks every variable for these two, and puts an abstract
            # array in it. Orbax restores the None.
            rank = len(metadata.get("out_sharding") or ())
            return box.replace(shape=(0,) * max(1, rank), dtype=jnp.float32)
        return box

    return jax.tree.map(mend, buffers, is_leaf=is_variable)


def _is_traced_for_nnx() -> bool:
    """Other callers map over state and parameters together, which needs equal metadata."""
    return isinstance(jnp.zeros(()), jax.core.Tracer) and any(
        frame.f_globals.get("__name__", "").startswith("flax.nnx")
        and frame.f_code.co_qualname in ("Optimizer.__init__", "eval_shape")
        for frame, _ in traceback.walk_stack(None)
    )
