"""Dynamic loss scaling."""

import math
from collections.abc import Hashable

import jax
import jax.numpy as jnp
import optax
from jax import Array

from optax_lamb import _norms as norms
from optax_lamb._analysis import refusals
from optax_lamb._base import checks, formulas
from optax_lamb._base.arrays import is_quantized, is_traced, is_trainable, widen
from optax_lamb._base.formulas import Scalar
from optax_lamb._base.trees import Params, Tree
from optax_lamb._format import LossScaleState, MasterWeightsState, MomentumSgdState
from optax_lamb._state.entries import find_substates
from optax_lamb._state.options import ScaleBounds, announce
from optax_lamb._step.skipping import update_unless


def with_loss_scaling(
    inner: optax.GradientTransformation,
    *,
    initial_scale: Scalar = 2.0**15,
    growth_interval: int | Array | None = 2000,
    growth_factor: Scalar = 2.0,
    backoff_factor: Scalar = 0.5,
    min_scale: Scalar = 1.0,
    max_scale: Scalar = 2.0**24,
    axis_name: Hashable = None,
    hysteresis: int | Array = 1,
) -> optax.GradientTransformationExtraArgs:
    """Loss scaling for any optimizer. Multiply the loss by `loss_scale(state)`; then each step:

        grad = float32(grad) / scale
        if any element is inf or NaN: skip the step, and scale *= backoff_factor
        else: run `inner`, and after growth_interval such steps in a row, scale *= growth_factor

    A skipped step leaves the parameters and all of the inner state as they were. Make this the
    outermost wrapper, so that clipping sees unscaled gradients. Inside `optax.MultiSteps`, which
    would keep a bad gradient for good, it is refused.

    Args:
        inner: The optimizer. It sees float32 gradients, so an Optax optimizer on 16-bit
            parameters belongs inside `with_master_weights`, and `init` warns if it is not.
        initial_scale: The first scale, within the two bounds.
        growth_interval: A positive integer, or None for a scale that neither grows nor shrinks.
        growth_factor: Above 1.
        backoff_factor: Between 0 and 1.
        min_scale: The least scale.
        max_scale: The greatest scale.
        axis_name: The axes of `shard_map` or `pmap` whose shards must agree on skipping, as in
            `lamb`.
        hysteresis: A positive integer. Above 1, a lone bad batch leaves the scale as it is. The
            scale then falls after this many skipped steps in a row. Once the run has skipped this
            many in all, it also falls if a skip comes within `growth_interval` steps of the last.

    Examples:
        >>> tx = optax_lamb.with_loss_scaling(optax_lamb.momentum_sgd(0.25))
        >>> params = jnp.ones(1, jnp.float16)
        >>> state = tx.init(params)
        >>> scaled_loss = lambda p: p.astype(jnp.float32).sum() * optax_lamb.loss_scale(state)
        >>> tx.update(jax.grad(scaled_loss)(params), state, params)[0]
        Array([-0.25], dtype=float16)
    """
    inner = optax.with_extra_args_support(inner)
    _check_scales(min_scale=min_scale, initial_scale=initial_scale, max_scale=max_scale)
    checks.hyperparameter("growth_factor", growth_factor, "above 1", lambda x: 1 < x < math.inf)
    checks.hyperparameter("backoff_factor", backoff_factor, "between 0 and 1", lambda x: 0 < x < 1)
    checks.positive_integer("hysteresis", hysteresis)
    if growth_interval is None:
        bounds = ScaleBounds(initial_scale, initial_scale)
    else:
        checks.positive_integer("growth_interval", growth_interval, ", or None for a fixed scale")
        bounds = ScaleBounds(min_scale, max_scale)

    def init(params: Tree) -> LossScaleState:
        # Separate arrays, because one buffer cannot be donated twice.
        finite, total, in_a_row = (jnp.zeros((), jnp.int32) for _ in range(3))
        scale, inner_state = jnp.array(initial_scale, jnp.float32), inner.init(params)
        # Without one of our optimizers, nobody has chosen how 16-bit leaves keep their small steps.
        if not find_substates(inner_state, (MasterWeightsState, MomentumSgdState)):
            refusals.warn_of_missing_masters(
                "with_loss_scaling", Params(params, allow_quantized=True)
            )
        announce(scale, bounds)
        return LossScaleState(scale, finite, total, in_a_row, inner_state)

    def next_scale(state: LossScaleState, total: Array, in_a_row: Array) -> tuple[Array, Array]:
        """The new `scale` and `finite_steps`. The two counts of skips include this step."""
        is_skipped = in_a_row > 0
        finite_steps = jnp.where(is_skipped, 0, optax.safe_increment(state.finite_steps))
        factors = growth_factor, backoff_factor, min_scale, max_scale
        growth, backoff, lowest, highest = formulas.cast_like(state.scale, factors)
        if growth_interval is None:
            return jnp.clip(state.scale, lowest, highest), finite_steps

        interval, patience = (jnp.asarray(x, jnp.int32) for x in (growth_interval, hysteresis))
        # An overflow recurs if some finite steps, but under an interval, have followed the last.
        recurs = (state.finite_steps > 0) & (state.finite_steps < interval) & (total >= patience)
        falls = (in_a_row >= patience) | (is_skipped & recurs)
        grows = ~is_skipped & (finite_steps % interval == 0)
        scale = state.scale * jnp.where(falls, backoff, jnp.where(grows, growth, 1))
        return jnp.clip(scale, lowest, highest), finite_steps

    def update(
        updates: Tree, state: Tree, params: Tree = None, **extra: object
    ) -> tuple[Tree, Tree]:
        checks.state(state, LossScaleState)
        refusals.refuse_accumulator()
        factor = 1 / state.scale
        # A quantized leaf is frozen, so it does not matter if its gradient overflows.
        tree = Params(updates, allow_quantized=True)
        overflows = norms.any_nonzero(_is_not_finite, tree, axis_name, factor)
        grads = jax.tree.map(lambda g: _unscale(g, factor) if is_trainable(g) else g, updates)
        steps, inner_state = update_unless(
            overflows, inner, grads, state.inner_state, params, extra
        )
        total = jnp.where(overflows, optax.safe_increment(state.total_skipped), state.total_skipped)
        in_a_row = jnp.where(overflows, optax.safe_increment(state.consecutive_skipped), 0)
        scale, finite_steps = next_scale(state, total, in_a_row)
        return steps, LossScaleState(scale, finite_steps, total, in_a_row, inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


@jax.jit
def _unscale(grad: Array, factor: Array) -> Array:
    if is_quantized(grad):  # It keeps its dtype, since JAX adds no other to its parameter.
        return (grad.astype(jnp.float32) * factor).astype(grad.dtype)
    return formulas.rescale_and_limit(widen(grad), factor, None)


def _is_not_finite(grad: Array, factor: Array) -> Array:
    """1 for each element that is inf or NaN once it is unscaled, and 0 for the others."""
    return (~jnp.isfinite(_unscale(grad, factor))).astype(jnp.float32)


def _check_scales(**ascending: Scalar) -> None:
    for name, value in ascending.items():
        wanted = "from 2**-126 to 2**126"  # So that its inverse is a normal float32 too.
        checks.hyperparameter(
            name, value, wanted, lambda x: 2**-126 <= x <= 2**126, refuse_16bit=True
        )
    values = list(ascending.values())
    if not any(map(is_traced, values)) and values != sorted(values):
        raise ValueError(f"The scales must satisfy {' <= '.join(ascending)}; got {ascending}.")
