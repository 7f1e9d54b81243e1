"""The master codecs whose residual is an integer: the master's next bits after the parameter's.

Every such integer gives a master that rounds to the parameter, so a stale residual does no harm.
For the same reason no integer can hold a miss, which is lost. Nor is there room for the thresholds
of the float32 residual, so these codecs dither by starting each master up to half a gap from its
parameter.

An *offset* counts the float32 values that the master lies further from zero than the parameter.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_lamb._base.arrays import (
    F16_SMALLEST,
    F16_SMALLEST_NORMAL,
    NEAREST,
    extra_bits,
    pass_gradient,
    round_with_noise,
    subnormal_lift,
    with_sign,
)
from optax_lamb._base.randomness import random_bits
from optax_lamb._storage.masters import MasterCodec, away_from_zero


class SplitResidual(MasterCodec):
    """Keeps how many float32 values the master lies further from zero than the parameter."""

    option = "split"
    residual_dtype = np.dtype(np.int16)

    def join(self, param: Array, residual: Array, dtype: np.dtype) -> Array:
        return _add_offset(param, residual, dtype)

    def split(self, master: Array, param: Array, dtype: np.dtype) -> Array:
        return _offset_between(param, master, dtype).astype(jnp.int16)

    def nearest_param(self, master: Array, dtype: np.dtype) -> Array:
        # Ties go away from zero. With ties to even, an even parameter would own the ties on both
        # sides, and need 65,537 different residuals.
        return round_with_noise(away_from_zero(master, dtype), dtype, NEAREST)

    def start(self, param: Array, noise: Array, dtype: np.dtype) -> Array:
        return _random_offset(param, noise, dtype).astype(jnp.int16)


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
        magnitude = _from_rank(_rank(abs(param), least_normal) + distance, least_normal)
        return _master_with_magnitude(param, magnitude)

    def split(self, master: Array, param: Array, dtype: np.dtype) -> Array:
        least_normal = _least_normal(dtype)
        magnitude = abs(jnp.maximum(jnp.where(param < 0, -master, master), 0))
        distance = (_rank(magnitude, least_normal) - _rank(abs(param), least_normal)).view(
            jnp.int32
        )
        return jnp.clip(distance >> (extra_bits(dtype) - 8), -128, 127).astype(jnp.int8)

    def round_master(self, master: Array, dtype: np.dtype, seed: Array | None) -> Array:
        noise = NEAREST if seed is None else random_bits(seed, master.shape)
        more_bits: Array | int = 8
        if dtype == jnp.float16:
            # A parameter of zero has no residual, so a master within half a gap of zero cannot be
            # stored. It is rounded to zero or to that half gap.
            more_bits = jnp.where(abs(master) < F16_SMALLEST / 2, np.uint32(1), np.uint32(8))
        return round_with_noise(master, dtype, noise, more_bits)

    def nearest_param(self, master: Array, dtype: np.dtype) -> Array:
        return round_with_noise(master, dtype, NEAREST)

    def start(self, param: Array, noise: Array, dtype: np.dtype) -> Array:
        return _random_signed_integer(param, noise, 8).astype(jnp.int8)


def _least_normal(dtype: np.dtype) -> float:
    """For `_rank`. A bfloat16 has the range of float32."""
    return F16_SMALLEST_NORMAL if dtype == jnp.float16 else 0.0


def _add_offset(param: Array, offset: Array, dtype: np.dtype) -> Array:
    """The master at this offset."""
    lift = subnormal_lift(param, dtype)
    offset = offset.astype(jnp.int32)
    if dtype == jnp.float16:
        # The user may have replaced a parameter that allowed a longer offset than this one does.
        offset = jnp.maximum(offset, -_reach_towards_zero(param, dtype))
    bits = (abs(param) + lift).view(jnp.int32) + offset
    return _master_with_magnitude(param, bits.view(jnp.float32) - lift)


def _offset_between(param: Array, master: Array, dtype: np.dtype) -> Array:
    """The offset of `master`, or of the nearest master that still rounds to `param`."""
    lift = subnormal_lift(param, dtype)
    magnitude = jnp.maximum(jnp.where(param < 0, -master, master) + lift, 0)
    offset = abs(magnitude).view(jnp.int32) - (abs(param) + lift).view(jnp.int32)
    return jnp.clip(offset, -_reach_towards_zero(param, dtype), _half_gap(dtype) - 1)


def _random_offset(param: Array, noise: Array, dtype: np.dtype) -> Array:
    """An offset on either side with equal chance, and uniform over that side's whole reach."""
    offset = _random_signed_integer(param, noise, extra_bits(dtype))
    has_double_reach = (offset < 0) & (_reach_towards_zero(param, dtype) > _half_gap(dtype))
    return jnp.where(has_double_reach, 2 * offset + 1, offset)


def _random_signed_integer(param: Array, noise: Array, bits: int) -> Array:
    """A uniform integer with this many bits, including the sign, to serve as an offset.

    XLA flushes float32's subnormals to zero, so it is not negative for the smallest normal value.
    """
    offset = noise.view(jnp.int32) >> (32 - bits)
    return jnp.where(abs(param) == np.finfo(np.float32).tiny, jnp.maximum(offset, 0), offset)


def _master_with_magnitude(param: Array, magnitude: Array) -> Array:
    """`magnitude` with the sign of `param`. A parameter of zero, inf or NaN is its own master."""
    master = with_sign(magnitude, param)
    return pass_gradient(jnp.where((param != 0) & jnp.isfinite(param), master, param), param)


def _half_gap(dtype: np.dtype) -> int:
    """Half the gap between neighbours in `dtype`, as an offset."""
    return 2 ** (extra_bits(dtype) - 1)


def _reach_towards_zero(param: Array, dtype: np.dtype) -> Array | int:
    """How many float32 values closer to zero than `param` its master may lie.

    Two float16 values need twice the usual range: the smallest one, which stands for every master
    down to 0, and the smallest normal one, below which float32's values lie closer together.
    """
    usual = _half_gap(dtype)
    if dtype != jnp.float16:
        return usual
    reaches_further = (abs(param) == F16_SMALLEST) | (abs(param) == F16_SMALLEST_NORMAL)
    return jnp.where(reaches_further, np.int32(2 * usual), np.int32(usual))


def _rank(magnitude: Array, least_normal: float) -> Array:
    """A uint32 that grows by the same amount from each value of a narrow float to the next.

    The bits of a float32 do that, except among the narrow float's subnormals, which lie below
    `least_normal`. Doubling the normal values frees a binade for those, and they are shifted into
    it. Pass 0 if the narrow float has float32's range.
    """
    lifted = magnitude + jnp.maximum(magnitude, least_normal) if least_normal else magnitude
    return lifted.view(jnp.uint32)


def _from_rank(bits: Array, least_normal: float) -> Array:
    """The inverse of `_rank`."""
    lifted = bits.view(jnp.float32)
    return jnp.minimum(lifted - least_normal, lifted * 0.5) if least_normal else lifted
