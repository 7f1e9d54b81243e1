"""Reading and setting the masters in any nesting of Optax states."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_lamb._base.arrays import narrow, wide_dtype, widen
from optax_lamb._base.trees import Params
from optax_lamb._base.xla_hints import following_sharding
from optax_lamb._format import MasterWeightsState
from optax_lamb._math.array_types import dtype_of, is_half, is_traced, on_device, placed_like
from optax_lamb._state.entries import (
    WRONG_PARAMS,
    Entry,
    describe,
    describe_residuals,
    find_parts,
    require_parts,
)
from optax_lamb._state.roles import Role
from optax_lamb._storage.masters import MasterCodec, decode_master
from optax_lamb._tree import boxes
from optax_lamb._tree.paths import Path, Tree, name_of


class StoredWeight(NamedTuple):
    """A parameter, and the residual that makes a master of it, if it has one."""

    param: Array
    residual: Array | None = None
    codec: MasterCodec = MasterCodec()

    def master(self) -> Array:
        return decode_master(self.codec, *jax.tree.map(on_device, (self.param, self.residual)))


def half_weights(state: Tree, params: Tree) -> dict[Path, StoredWeight]:
    """Each half-precision parameter, by its path."""
    if find_parts(params, MasterWeightsState):
        raise TypeError("`params` holds an optimizer's state. Pass `state, params` in this order.")
    tree = Params(params, allow_quantized=True)
    half = {tree.paths[name]: StoredWeight(x) for name, x in tree.floats.items() if is_half(x)}
    for entry in describe_residuals(state):
        weight = half.get(entry.path)
        if (
            weight is None
            or weight.param.shape != entry.value.shape
            or weight.residual is not None
            or not isinstance(entry.codec, MasterCodec)
        ):
            raise ValueError(
                f"The state's {entry.value.dtype} residual of '{name_of(entry.path)}' fits no "
                f"half-precision leaf of `params`, or that leaf has two. {WRONG_PARAMS} To change "
                "their dtype, use `param_dtype` in `convert_state`."
            )
        half[entry.path] = StoredWeight(weight.param, entry.value, entry.codec)
    return half


def master_params(state: Tree, params: Tree) -> Tree:
    """The full-precision weights, `param + residual`, as a tree like `params`.

    A half-precision leaf with no master comes back widened, and any other leaf as it is.

    >>> params = {"w": jnp.ones(2, jnp.bfloat16)}
    >>> optax_lamb.master_params(optax_lamb.lamb(1e-3).init(params), params)
    {'w': Array([1., 1.], dtype=float32)}
    """
    masters = {path: weight.master() for path, weight in half_weights(state, params).items()}
    tree = Params(params, allow_quantized=True)
    return tree.unflatten({k: masters.get(tree.paths[k], x) for k, x in tree.leaves.items()})


def set_master_params(state: Tree, params: Tree, weights: Tree) -> tuple[Tree, Tree]:
    """Puts full-precision `weights` into a run, and returns the new `(params, state)`.

    The weights are rounded to the dtypes of `params`, and the state keeps the rest, as far as its
    storage can. Moments, counts and shardings stay. So does a leaf whose weight is None, or that is
    no float of 16 bits or more. Where an Optax optimizer keeps a copy of the weights, as
    `schedule_free` does, the copy moves with them.

    A weight that comes in its parameter's own dtype has no further bits to keep. So with `"split"`
    and `"split8"` its residual stays, and with that the dither.

    >>> weights = jnp.array([1 + 2**-20])
    >>> params = weights.astype(jnp.bfloat16)
    >>> state = optax_lamb.lamb(1e-3).init(params)
    >>> params, state = optax_lamb.set_master_params(state, params, weights)
    >>> bool(params == 1), bool(optax_lamb.master_params(state, params) == weights)
    (True, True)
    """
    if half_weights(state, params):
        made_by = "one of our optimizers, or of `with_master_weights`"
        require_parts(state, MasterWeightsState, made_by)
    tree, half = Params(params, allow_quantized=True), half_weights(state, params)
    given = tree.gradients(weights, "tree `weights`", "Give it the structure of `params`.")
    new_params, changes = dict(tree.leaves), {}
    for name, weight in given.items():
        old = half.get(tree.paths[name]) or StoredWeight(tree.floats[name])
        weight = on_device(placed_like(weight, old.param))
        new = store_weight(name, weight, dtype_of(old.param), old.codec)
        if old.codec.dithers_at_start and dtype_of(weight) == dtype_of(old.param):
            new = new._replace(residual=None)  # The old one stays.
            weight = old._replace(param=new.param).master()
        new_params[name] = _in_place_of(old.param, new.param)
        changes[tree.paths[name]] = old, weight, new.residual

    def updated(entry: Entry) -> Array:
        x = entry.value
        if entry.path not in changes:
            return x
        old, weight, residual = changes[entry.path]
        if np.shape(x) != np.shape(weight):
            return x
        if entry.role is Role.RESIDUAL and residual is not None:
            return _in_place_of(x, residual)
        if entry.role is Role.COPY:
            return placed_like(moved_along(on_device(x), old.master(), weight), x)
        return x

    state = boxes.refilled(state, [updated(entry) for entry in describe(state, params)])
    return boxes.refilled(params, list(new_params.values())), state


def store_weight(name: str, weight: Array, dtype: np.dtype, codec: MasterCodec) -> StoredWeight:
    """The parameter of this dtype, and the residual, that come closest to `weight`."""
    param, residual, overflows = _store(weight, dtype, codec)
    if not is_traced(overflows) and overflows:
        raise ValueError(
            f"Leaf '{name}' has a weight too large for {param.dtype}. Keep it in a wider dtype."
        )
    return StoredWeight(param, residual, codec)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _store(weight: Array, dtype: np.dtype, codec: MasterCodec) -> tuple[Array, Array | None, Array]:
    """The parameter, the residual, and whether a finite weight became infinite."""
    wide = weight.astype(wide_dtype(dtype))
    param, residual = (wide, None) if wide.dtype == dtype else codec.store(wide, dtype)
    return param, residual, (jnp.isinf(param) & jnp.isfinite(weight)).any()


@jax.jit
def moved_along(copy: Array, old: Array, new: Array) -> Array:
    """A copy of the weights, as far from the `new` ones as it was from the `old`."""
    old = widen(old)
    moved = narrow(new.astype(old.dtype) + (copy.astype(old.dtype) - old), copy.dtype)
    return jnp.where(new == old, copy, moved)


def _in_place_of(old: Array, new: Array) -> Array:
    """`new`, placed and sharded like `old`, whether or not this runs under `jit`."""
    return placed_like(following_sharding(new, old), old)
