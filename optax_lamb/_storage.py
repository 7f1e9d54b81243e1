"""How one half-precision array and its residual hold a float32 master, and take a step."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_lamb._platforms import unshared, widen_exactly
from optax_lamb._rounding import (
    pass_gradient,
    random_bits,
    round_nearest,
    round_with_noise,
    subnormal_lift,
)
from optax_lamb._skipping import NO_STEP, hold
from optax_lamb._trees import sharded_like

RESIDUAL_DTYPES: dict[str | None, Any] = {
    "float32": np.dtype(np.float32),
    "split": np.dtype(np.int16),
    "stochastic": None,
    None: None,
}


@jax.jit
def master(param: Array, residual: Array | None) -> Array:
    wide = widen_exactly(param)
    if residual is None:
        return wide
    if residual.dtype == jnp.int16:
        return _add_split(wide, residual, param.dtype)
    return wide + residual


@jax.jit
def master_again(param: Array, residual: Array | None) -> Array:
    return master(*unshared((param, residual)))


@functools.partial(jax.jit, static_argnums=0)
def take_step(
    update_dtype: Any,
    param: Array,
    residual: Array | None,
    step: Array,
    seed: Array | None,
    skip: Array | None,
) -> tuple[Array, Array | None]:
    """The update that moves `param` next to the new master, and the residual that it leaves."""
    dtype, wide, step = param.dtype, widen_exactly(param), step.astype(jnp.float32)
    new_master = master(param, residual) + hold(skip, 0.0, step)

    if seed is not None:
        # A 16-bit update cannot reach every value next to a sum that cancels. There the step is
        # rounded instead, which keeps the result unbiased: adding it is then exact.
        cancels = (abs(new_master) <= jnp.minimum(abs(wide), abs(step))) & (update_dtype == dtype)
        noise = random_bits(seed, param.shape)
        rounded = round_with_noise(jnp.where(cancels, step, new_master), dtype, noise)
        update = jnp.where(cancels, rounded, rounded - wide)
    elif residual is not None and residual.dtype == jnp.int16:
        # Ties to even would need 65,537 different residuals, so they go away from zero.
        update = round_with_noise(new_master, dtype, np.uint32(2**31)) - wide
    else:
        update = round_nearest(new_master, dtype) - wide
    if update_dtype == dtype:
        update = round_nearest(update, dtype)
    update = sharded_like(hold(skip, NO_STEP, update.astype(update_dtype)), param)
    if residual is None:
        return update, None

    # The same expression as in optax.apply_updates, so that XLA computes it once for both.
    landed = widen_exactly((param.astype(update_dtype) + update).astype(dtype))
    rest = _split(new_master, landed, dtype) if residual.dtype == jnp.int16 else new_master - landed
    return update, sharded_like(rest, residual)


def _add_split(param: Array, residual: Array, dtype: Any) -> Array:
    """The float32 that lies `residual` steps further from zero than `param`."""
    lift = subnormal_lift(param, dtype)
    # A residual that outlived its parameter, because weights were loaded, must not cross zero.
    bits = jnp.maximum((abs(param) + lift).view(jnp.int32) + residual.astype(jnp.int32), 0)
    magnitude = bits.view(jnp.float32) - lift
    return pass_gradient(jnp.where(param < 0, -magnitude, magnitude), param)


def _split(new_master: Array, param: Array, dtype: Any) -> Array:
    """The inverse of `_add_split`, as far as 16 bits reach."""
    lift = subnormal_lift(param, dtype)
    magnitude = jnp.maximum(jnp.where(param < 0, -new_master, new_master) + lift, 0)
    steps = abs(magnitude).view(jnp.int32) - (abs(param) + lift).view(jnp.int32)
    return jnp.clip(steps, -(2**15), 2**15 - 1).astype(jnp.int16)
