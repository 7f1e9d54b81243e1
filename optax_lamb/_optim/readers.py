"""Reading trust ratios and the loss scale from any nesting of Optax states."""

import warnings
from typing import Any

import optax
from jax import Array

from optax_lamb._optim.loss_scaling import LossScaleState
from optax_lamb._optim.states import REMEDY, find, required
from optax_lamb._optim.trust import TrustRatioState, leaf_ids, logged_ratios
from optax_lamb._tree import Params, Tree, checks


def trust_ratios(state: Any, params: Tree) -> Tree:
    """The trust ratios of the last step, in float32, as a tree like `params`.

    A leaf has a scalar, or with `layer_axes` one ratio per layer. The ratio is 1 before the first
    step, where a leaf does not adapt, and where another kind of optimizer updates it.

    >>> tx = optax_lamb.lamb(1e-3, layer_axes=0)
    >>> params = grads = jnp.array([[2.0, 2.0], [8.0, 8.0]])
    >>> _, state = tx.update(grads, tx.init(params), params)
    >>> [round(ratio, 3) for ratio in optax_lamb.trust_ratios(state, params).tolist()]
    [2.0, 8.0]
    """
    logs = required(state, TrustRatioState, "`lamb` or `scale_by_trust_ratio`")
    tree = Params(params, allow_quantized=True)
    ratios, has_all = logged_ratios(logs, leaf_ids(list(tree.leaves)))
    if not checks.is_traced(has_all) and not has_all:
        raise ValueError(f"The state logs ratios of leaves that `params` lacks. {REMEDY}")
    layered = {k: x for log in logs if len(log.ratios) > 1 for k, x in log.layer_ratios.items()}
    return tree.unflatten(dict(zip(tree.leaves, ratios, strict=True)) | layered)


def loss_scale(state: Any) -> Array:
    """What to multiply the loss by before differentiating it: a float32 scalar.

    >>> tx = optax_lamb.with_loss_scaling(optax_lamb.lamb(1e-3))
    >>> optax_lamb.loss_scale(tx.init(jnp.ones(2, jnp.float16)))
    Array(32768., dtype=float32)
    """
    found = required(state, LossScaleState, "`with_loss_scaling`")
    if len(found) > 1:
        raise ValueError(
            f"The state has {len(found)} loss scales, but a loss can have only one. Put one "
            "`with_loss_scaling` around the whole optimizer."
        )
    if any(find(x, LossScaleState) for x in find(state, optax.MultiStepsState)):
        warnings.warn(
            "`with_loss_scaling` is inside `optax.MultiSteps`, whose accumulator never recovers "
            "from an overflow. Use `with_loss_scaling(optax.MultiSteps(...))`.",
            stacklevel=2,
        )
    return found[0].scale
