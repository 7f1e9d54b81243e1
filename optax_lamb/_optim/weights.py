"""Reading and setting the masters in any nesting of Optax states."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_lamb._math.rounding import narrow, wide_dtype, widen
from optax_lamb._optim.master import MasterWeightsState
from optax_lamb._optim.roles import Role, role_of
from optax_lamb._optim.states import REMEDY, Slot, find, required, slots
from optax_lamb._store import BY_RESIDUAL, decode_master
from optax_lamb._tree import Leaf, Params, Tree, boxes, checks, dtype_of, is_half
from optax_lamb._tree.leaf import on_device, placed_like, sharded_like
from optax_lamb._tree.paths import Path, is_absent, name_of, with_paths


def half_leaves(state: Any, params: Tree) -> dict[Path, Leaf]:
    """Each half-precision parameter, with its residual if it has one."""
    if find(params, MasterWeightsState):
        raise TypeError("`params` holds an optimizer's state. Pass `state, params` in this order.")
    tree = Params(params, allow_quantized=True)
    half = {tree.paths[name]: Leaf(x) for name, x in tree.floats.items() if is_half(x)}
    for found in find(state, MasterWeightsState):
        for path, x in with_paths(found.residual):
            if is_absent(x) or not x.size:
                continue
            fits = path in half and half[path].value.shape == x.shape
            if not fits or half[path].residual is not None or dtype_of(x) not in BY_RESIDUAL:
                raise ValueError(
                    f"The state's {x.dtype} residual of '{name_of(path)}' fits no "
                    f"half-precision leaf of `params`, or that leaf has two. {REMEDY} To change "
                    "their dtype, use `param_dtype` in `convert_state`."
                )
            half[path].residual = x
    return half


def master_of(leaf: Leaf) -> Array:
    return decode_master(BY_RESIDUAL[dtype_of(leaf.residual)], jax.tree.map(on_device, leaf))


def master_params(state: Any, params: Tree) -> Tree:
    """The full-precision weights, `param + residual`, as a tree like `params`.

    A half-precision leaf with no master comes back widened, and any other leaf as it is.

    >>> params = {"w": jnp.ones(2, jnp.bfloat16)}
    >>> optax_lamb.master_params(optax_lamb.lamb(1e-3).init(params), params)
    {'w': Array([1., 1.], dtype=float32)}
    """
    masters = {path: master_of(leaf) for path, leaf in half_leaves(state, params).items()}
    tree = Params(params, allow_quantized=True)
    return tree.unflatten({k: masters.get(tree.paths[k], x) for k, x in tree.leaves.items()})


def set_master_params(state: Any, params: Tree, weights: Tree) -> tuple[Tree, Any]:
    """Puts full-precision `weights` into a run, and returns the new `(params, state)`.

    The weights are rounded to the dtypes of `params`, and the state keeps the rest, as far as its
    storage can. Moments, counts and shardings stay. So does a leaf whose weight is None, or that is
    no float of 16 bits or more. The new masters replace any `dither`. Where an Optax optimizer
    keeps a copy of the weights, as `schedule_free` does, the copy moves with them.

    >>> weights = jnp.array([1 + 2**-20])
    >>> params = weights.astype(jnp.bfloat16)
    >>> state = optax_lamb.lamb(1e-3).init(params)
    >>> params, state = optax_lamb.set_master_params(state, params, weights)
    >>> bool(params == 1), bool(optax_lamb.master_params(state, params) == weights)
    (True, True)
    """
    if half_leaves(state, params):
        required(state, MasterWeightsState, "one of our optimizers, or of `with_master_weights`")
    return load_weights(state, params, weights)


def load_weights(state: Any, params: Tree, weights: Tree) -> tuple[Tree, Any]:
    tree, half = Params(params, allow_quantized=True), half_leaves(state, params)
    given = tree.gradients(weights, "tree `weights`", "Give it the structure of `params`.")
    values, new = dict(tree.leaves), {}
    for name, weight in given.items():
        leaf = half.get(tree.paths[name]) or Leaf(tree.floats[name])
        weight = on_device(placed_like(weight, leaf.value))
        param, residual = stored(name, weight, dtype_of(leaf.value), dtype_of(leaf.residual))
        values[name] = in_place_of(leaf.value, param)
        new[tree.paths[name]] = leaf, weight, residual

    def renewed(slot: Slot, x: Any) -> Any:
        if slot.path not in new or np.shape(x) != np.shape(new[slot.path][1]):
            return x
        leaf, weight, residual = new[slot.path]
        if role_of(slot) is Role.RESIDUAL:
            return in_place_of(x, residual) if x.size else x
        if role_of(slot) is Role.COPY:
            return placed_like(moved_along(on_device(x), master_of(leaf), weight), x)
        return x

    state = boxes.refilled(state, [renewed(*pair) for pair in slots(state, params)])
    return boxes.refilled(params, list(values.values())), state


def in_place_of(old: Array, new: Array) -> Array:
    """`new`, placed like `old`. Under `jit`, an automatic sharding spreads only along data flow."""
    if checks.is_traced(old):
        new = jnp.where(False, sharded_like(on_device(old), new), new)  # XLA folds this later.
    return placed_like(new, old)


def stored(name: str, weight: Array, dtype: Any, residual_dtype: Any) -> tuple[Array, Any]:
    """The parameter and the residual, of these dtypes, that come closest to `weight`."""
    param, residual, overflows = _stored(weight, dtype, residual_dtype)
    if not checks.is_traced(overflows) and overflows:
        raise ValueError(
            f"Leaf '{name}' has a weight too large for {param.dtype}. Keep it in a wider dtype."
        )
    return param, residual


@functools.partial(jax.jit, static_argnums=(1, 2))
def _stored(weight: Array, dtype: Any, residual_dtype: Any) -> tuple[Array, Array | None, Array]:
    """The parameter, the residual, and whether a finite weight became infinite."""
    wide = weight.astype(wide_dtype(dtype))
    codec = BY_RESIDUAL[residual_dtype]
    param, residual = (wide, None) if wide.dtype == dtype else codec.store(wide, dtype)
    return param, residual, (jnp.isinf(param) & jnp.isfinite(weight)).any()


@jax.jit
def moved_along(copy: Array, old: Array, new: Array) -> Array:
    """A copy of the weights, as far from the `new` ones as it was from the `old`."""
    old = widen(old)
    moved = narrow(new.astype(old.dtype) + (copy.astype(old.dtype) - old), copy.dtype)
    return jnp.where(new == old, copy, moved)
