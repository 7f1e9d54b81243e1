"""Reading and setting the masters, trust ratios and loss scale in any nesting of Optax states."""

import collections
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from optax_lamb._base.arrays import (
    dtype_of,
    elementwise,
    is_on_host,
    is_traced,
    narrow,
    on_device,
    placed_like,
    wide_dtype,
    widen,
)
from optax_lamb._base.trees import Params, Path, Tree, name_of, refilled
from optax_lamb._base.xla_hints import following_sharding
from optax_lamb._format import (
    LayerwiseState,
    LossScaleState,
    MasterWeightsState,
    TrustRatioState,
    leaf_ids,
)
from optax_lamb._state.entries import (
    WRONG_PARAMS,
    Role,
    describe,
    find_substates,
    require_substates,
)
from optax_lamb._storage.masters import MasterCodec, decode_master

SCALE_OUTSIDE = (
    "`with_loss_scaling` is inside `optax.MultiSteps`, whose accumulator never recovers from an "
    "overflow. Use `with_loss_scaling(optax.MultiSteps(...))`."
)


class StoredWeight(NamedTuple):
    """A parameter, and the residual that makes a master of it, if it has one."""

    param: Array
    residual: Array | None = None
    codec: MasterCodec = MasterCodec()

    def master(self) -> Array:
        return elementwise(functools.partial(decode_master, self.codec), self.param, self.residual)


def weights_16bit(state: Tree, params: Tree) -> dict[Path, StoredWeight]:
    """Each 16-bit parameter, by its path."""
    if find_substates(params, MasterWeightsState):
        raise TypeError("`params` holds an optimizer's state. Pass `state, params` in this order.")
    tree = Params(params, allow_quantized=True)
    leaves_16bit = {tree.paths[name]: StoredWeight(x) for name, x in tree.floats_16bit.items()}
    for entry in describe(find_substates(state, MasterWeightsState), params):
        if entry.role is not Role.RESIDUAL:
            continue
        weight = leaves_16bit.get(entry.path)
        if (
            weight is None
            or weight.param.shape != entry.value.shape
            or weight.residual is not None
            or not isinstance(entry.codec, MasterCodec)
        ):
            raise ValueError(
                f"The state's {entry.value.dtype} residual of '{name_of(entry.path)}' fits no "
                f"16-bit leaf of `params`, or that leaf has two. {WRONG_PARAMS} To change "
                "their dtype, use `param_dtype` in `convert_state`."
            )
        leaves_16bit[entry.path] = StoredWeight(weight.param, entry.value, entry.codec)
    return leaves_16bit


def master_params(state: Tree, params: Tree) -> Tree:
    """The full-precision weights, `param + residual`, as a tree like `params`.

    A 16-bit leaf with no master comes back widened, and any other leaf as it is. The masters of
    stacked matrices that `layerwise` has offloaded come back in the host's memory.

    Examples:
        >>> params = {"w": jnp.ones(2, jnp.bfloat16)}
        >>> optax_lamb.master_params(optax_lamb.lamb(1e-3).init(params), params)
        {'w': Array([1., 1.], dtype=float32)}
    """
    masters = {path: weight.master() for path, weight in weights_16bit(state, params).items()}
    if not find_substates(state, LayerwiseState):  # Any other step needs all weights at once too.
        masters = jax.tree.map(on_device, masters)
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

    Examples:
        >>> weights = jnp.array([1 + 2**-20])
        >>> params = weights.astype(jnp.bfloat16)
        >>> state = optax_lamb.lamb(1e-3).init(params)
        >>> params, state = optax_lamb.set_master_params(state, params, weights)
        >>> bool(params == 1), bool(optax_lamb.master_params(state, params) == weights)
        (True, True)
    """
    tree, leaves_16bit = Params(params, allow_quantized=True), weights_16bit(state, params)
    if leaves_16bit:
        made_by = "one of our optimizers, or of `with_master_weights`"
        require_substates(state, MasterWeightsState, made_by)
    given = tree.gradients(weights, "tree `weights`", "Give it the structure of `params`.")
    entries, by_leaf = describe(state, params), collections.defaultdict(list)
    for index, entry in enumerate(entries):
        by_leaf[entry.path, np.shape(entry.value), entry.role].append(index)
    new_params, arrays = dict(tree.leaves), [entry.value for entry in entries]

    # Each leaf is finished in turn, so that the devices hold only one of the `weights` at a time.
    for name, weight in given.items():
        path = tree.paths[name]
        old = leaves_16bit.get(path) or StoredWeight(tree.floats[name])
        weight = placed_like(weight, old.param)
        new = store_weight(name, weight, dtype_of(old.param), old.codec)
        if old.codec.dithers_at_start and dtype_of(weight) == dtype_of(old.param):
            new = new._replace(residual=None)  # The old one stays.
            weight = old._replace(param=new.param).master()
        new_params[name] = _in_place_of(old.param, new.param)
        if new.residual is not None:
            for i in by_leaf[path, np.shape(weight), Role.RESIDUAL]:
                arrays[i] = _in_place_of(arrays[i], new.residual)
        for i in by_leaf[path, np.shape(weight), Role.COPY]:
            moved = elementwise(moved_along, arrays[i], old.master(), weight)
            arrays[i] = placed_like(moved, arrays[i])
    return refilled(params, list(new_params.values())), refilled(state, arrays)


def store_weight(name: str, weight: Array, dtype: np.dtype, codec: MasterCodec) -> StoredWeight:
    """The parameter of this dtype, and the residual, that come closest to `weight`."""
    param, residual, overflows = elementwise(lambda x: _store(x, dtype, codec), weight)
    if not is_traced(overflows) and overflows.any():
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
    return placed_like(new if is_on_host(new) else following_sharding(new, old), old)


def trust_ratios(state: Tree, params: Tree) -> Tree:
    """The trust ratios of the last step, in float32, as a tree like `params`.

    A leaf has a scalar, or with `layer_axes` one ratio per layer. The ratio is 1 before the first
    step, where a leaf does not adapt, and where another kind of optimizer updates it. Under
    `layerwise`, a stacked leaf has one ratio per layer, padded with 1 to the deepest stack.

    Examples:
        >>> tx = optax_lamb.lamb(1e-3, layer_axes=0)
        >>> params = grads = jnp.array([[2.0, 2.0], [8.0, 8.0]])
        >>> _, state = tx.update(grads, tx.init(params), params)
        >>> [round(ratio, 3) for ratio in optax_lamb.trust_ratios(state, params).tolist()]
        [2.0, 8.0]
    """
    logs = require_substates(state, TrustRatioState, "`lamb` or `scale_by_trust_ratio`")
    logs = jax.tree.map(on_device, logs)
    tree = Params(params, allow_quantized=True)
    # `layerwise` keeps a log for each layer of its stacked leaves, if it has any.
    layers_states = [x.layers_state for x in find_substates(state, LayerwiseState)]
    stacked = [x for x in find_substates(layers_states, TrustRatioState) if x.ratios.ndim > 1]
    if sum(log.ratios.ndim - 1 for log in logs) != len(stacked):
        raise ValueError(
            "`state` has an axis of several runs, as under `jax.vmap` or `jax.pmap`. Map this call "
            "too: `jax.vmap(trust_ratios)(state, params)`."
        )
    ids = leaf_ids(list(tree.leaves))
    ratios, has_all = logged_ratios(logs, ids)
    found = dict(zip(tree.leaves, ratios, strict=True))
    if stacked:
        by_layer, has_all_of_layer = jax.vmap(logged_ratios, (0, None))(
            jax.tree.map(on_device, [x._replace(layer_ratios=None) for x in stacked]), ids
        )
        has_all &= has_all_of_layer.all()
        paths = {entry.path for entry in describe(layers_states, params)} & {*tree.paths.values()}
        if len(paths) < sum(log.ratios.shape[-1] - 1 for log in stacked):
            paths = {*tree.paths.values()}  # Without moments, nothing shows which are stacked.
        pairs = zip(tree.paths.items(), by_layer.T, strict=True)
        found |= {name: found[name] * x for (name, path), x in pairs if path in paths}
    if not is_traced(has_all) and not has_all:
        raise ValueError(f"The state logs ratios of leaves that `params` lacks. {WRONG_PARAMS}")
    # The log of an empty group has only its constant 1, and may have no dictionary of layers.
    logs = [log for log in logs if log.ratios.shape[-1] > 1]
    return tree.unflatten(found | {k: x for log in logs for k, x in log.layer_ratios.items()})


def logged_ratios(logs: list[TrustRatioState], ids: Array | np.ndarray) -> tuple[Array, Array]:
    """The ratios of the leaves with these `ids`, and whether the logs have no other leaves.

    It passes over the stacked logs of `layerwise`.
    """
    logs = [log for log in logs if log.ratios.ndim == 1]
    known = jnp.concatenate([log.leaf_ids[1:] for log in logs])
    logged = jnp.concatenate([log.ratios[1:] for log in logs])
    matches = (known[None] == ids[:, None]).all(axis=-1)
    return jnp.where(matches, logged[None], 1).prod(axis=1), matches.any(axis=0).all()


def loss_scale(state: Tree) -> Array:
    """What to multiply the loss by before differentiating it: a float32 scalar.

    Examples:
        >>> tx = optax_lamb.with_loss_scaling(optax_lamb.lamb(1e-3))
        >>> optax_lamb.loss_scale(tx.init(jnp.ones(2, jnp.float16)))
        Array(32768., dtype=float32)
    """
    found = require_substates(state, LossScaleState, "`with_loss_scaling`")
    if len(found) > 1:
        raise ValueError(
            f"The state has {len(found)} loss scales, but a loss can have only one. Put one "
            "`with_loss_scaling` around the whole optimizer."
        )
    if any(find_substates(x, LossScaleState) for x in find_substates(state, optax.MultiStepsState)):
        raise ValueError(SCALE_OUTSIDE)
    return found[0].scale
