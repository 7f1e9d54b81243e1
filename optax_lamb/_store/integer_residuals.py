"""The master codecs whose residual is an integer: the master's next bits after the parameter's.

Every such integer gives a master that rounds to the parameter, so a stale one does no harm. For the
same reason none can hold a miss, which is lost. Nor is there room for the thresholds of the float32
residual, so these codecs dither by starting each master up to half a gap from its parameter.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_lamb._math import offsets, randomness
from optax_lamb._math.rounding import (
    F16_SMALLEST,
    F16_SMALLEST_NORMAL,
    NEAREST,
    extra_bits,
    from_rank,
    rank,
    round_with_noise,
)
from optax_lamb._store.master_codec import MasterCodec, away_from_zero
from optax_lamb._store.registry import register


@register
class SplitResidual(MasterCodec):
    """Keeps how many float32 values the master lies further from zero than the parameter."""

    option = "split"
    residual_dtype = np.dtype(np.int16)

    def join(self, param: Array, residual: Array, dtype: np.dtype) -> Array:
        return offsets.add_offset(param, residual, dtype)

    def split(self, master: Array, param: Array, dtype: np.dtype) -> Array:
        return offsets.offset_between(param, master, dtype).astype(jnp.int16)

    def nearest_param(self, master: Array, dtype: np.dtype) -> Array:
        # Ties go away from zero. With ties to even, an even parameter would own the ties on both
        # sides, and need 65,537 different residuals.
        return round_with_noise(away_from_zero(master, dtype), dtype, NEAREST)

    def start(self, param: Array, noise: Array, dtype: np.dtype) -> Array:
        return offsets.random_offset(param, noise, dtype).astype(jnp.int16)


@register
class ByteResidual(MasterCodec):
    """Keeps how many 256ths of a gap the master lies further from zero than the parameter.

    It rounds the master to those 256ths at random, so that even smaller steps add up.
    """

    option = "split8"
    residual_dtype = np.dtype(np.int8)
    is_random = True

    def join(self, param: Array, residual: Array, dtype: np.dtype) -> Array:
        least_normal = _least_normal(dtype)
        distance = (residual.astype(jnp.int32) << (extra_bits(dtype) - 8)).view(jnp.uint32)
        magnitude = from_rank(rank(abs(param), least_normal) + distance, least_normal)
        return offsets.master_with_magnitude(param, magnitude)

    def split(self, master: Array, param: Array, dtype: np.dtype) -> Array:
        least_normal = _least_normal(dtype)
        magnitude = abs(jnp.maximum(jnp.where(param < 0, -master, master), 0))
        distance = (rank(magnitude, least_normal) - rank(abs(param), least_normal)).view(jnp.int32)
        return jnp.clip(distance >> (extra_bits(dtype) - 8), -128, 127).astype(jnp.int8)

    def round_master(self, master: Array, dtype: np.dtype, seed: Array | None) -> Array:
        noise = NEAREST if seed is None else randomness.random_bits(seed, master.shape)
        more_bits: Array | int = 8
        if dtype == jnp.float16:
            # A parameter of zero has no residual, so a master within half a gap of zero cannot be
            # stored. It is rounded to zero or to that half gap.
            more_bits = jnp.where(abs(master) < F16_SMALLEST / 2, np.uint32(1), np.uint32(8))
        return round_with_noise(master, dtype, noise, more_bits)

    def nearest_param(self, master: Array, dtype: np.dtype) -> Array:
        return round_with_noise(master, dtype, NEAREST)

    def start(self, param: Array, noise: Array, dtype: np.dtype) -> Array:
        return offsets.random_signed_integer(param, noise, 8).astype(jnp.int8)


def _least_normal(dtype: np.dtype) -> float:
    """For `rank`. A bfloat16 has the range of float32."""
    return F16_SMALLEST_NORMAL if dtype == jnp.float16 else 0.0
