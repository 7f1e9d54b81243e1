"""Reading trust ratios and the loss scale from any nesting of Optax states."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from optax_lamb._analysis.refusals import SCALE_OUTSIDE
from optax_lamb._base.trees import Params
from optax_lamb._engine.ratios import leaf_ids
from optax_lamb._format import (
    LayerwiseState,
    LossScaleState,
    MasterWeightsState,
    MomentumSgdState,
    TrustRatioState,
)
from optax_lamb._math.array_types import is_traced
from optax_lamb._state.entries import WRONG_PARAMS, find_parts, require_parts
from optax_lamb._tree.paths import Tree


def trust_ratios(state: Tree, params: Tree) -> Tree:
    """The trust ratios of the last step, in float32, as a tree like `params`.

    A leaf has a scalar, or with `layer_axes` one ratio per layer. The ratio is 1 before the first
    step, where a leaf does not adapt, and where another kind of optimizer updates it.

    >>> tx = optax_lamb.lamb(1e-3, layer_axes=0)
    >>> params = grads = jnp.array([[2.0, 2.0], [8.0, 8.0]])
    >>> _, state = tx.update(grads, tx.init(params), params)
    >>> [round(ratio, 3) for ratio in optax_lamb.trust_ratios(state, params).tolist()]
    [2.0, 8.0]
    """
    logs = require_parts(state, TrustRatioState, "`lamb` or `scale_by_trust_ratio`")
    tree = Params(params, allow_quantized=True)
    # `layerwise` keeps a log for each layer. The layers are the second item of `params`.
    stacked = find_parts(
        [x.layers_state for x in find_parts(state, LayerwiseState)], TrustRatioState
    )
    if sum(log.ratios.ndim - 1 for log in logs) != len(stacked):
        raise ValueError(
            "`state` has an axis of several runs, as under `jax.vmap` or `jax.pmap`. Map this call "
            "too: `jax.vmap(trust_ratios)(state, params)`."
        )
    ids = leaf_ids(list(tree.leaves))
    ratios, has_all = logged_ratios(logs, ids)
    found = dict(zip(tree.leaves, ratios, strict=True))
    if stacked:
        by_layer, has_all_of_layer = jax.vmap(logged_ratios, (0, None))(stacked, ids)
        has_all &= has_all_of_layer.all()
        found |= {k: x for k, x in zip(found, by_layer.T, strict=True) if tree.paths[k][0] == "1"}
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

    >>> tx = optax_lamb.with_loss_scaling(optax_lamb.lamb(1e-3))
    >>> optax_lamb.loss_scale(tx.init(jnp.ones(2, jnp.float16)))
    Array(32768., dtype=float32)
    """
    found = require_parts(state, LossScaleState, "`with_loss_scaling`")
    if len(found) > 1:
        raise ValueError(
            f"The state has {len(found)} loss scales, but a loss can have only one. Put one "
            "`with_loss_scaling` around the whole optimizer."
        )
    if any(find_parts(x, LossScaleState) for x in find_parts(state, optax.MultiStepsState)):
        raise ValueError(SCALE_OUTSIDE)
    return found[0].scale


def holds_one_of_our_optimizers(state: Tree) -> bool:
    """If not, nobody has chosen how half-precision leaves are to keep their small steps."""
    return bool(find_parts(state, (MasterWeightsState, MomentumSgdState)))
