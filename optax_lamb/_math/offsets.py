"""The distance from a 16-bit parameter to its float32 master, as an integer.

An *offset* counts the float32 values that the master lies further from zero than the parameter.
Here the parameter is given in float32, and `dtype` is the 16-bit dtype that it is stored in.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_lamb._math.rounding import (
    F16_SMALLEST,
    F16_SMALLEST_NORMAL,
    extra_bits,
    pass_gradient,
    subnormal_lift,
    with_sign,
)


def add_offset(param: Array, offset: Array, dtype: np.dtype) -> Array:
    """The master at this offset."""
    lift = subnormal_lift(param, dtype)
    offset = offset.astype(jnp.int32)
    if dtype == jnp.float16:
        # The user may have replaced a parameter that allowed a longer offset than this one does.
        offset = jnp.maximum(offset, -_reach_towards_zero(param, dtype))
    bits = (abs(param) + lift).view(jnp.int32) + offset
    return master_with_magnitude(param, bits.view(jnp.float32) - lift)


def offset_between(param: Array, master: Array, dtype: np.dtype) -> Array:
    """The offset of `master`, or of the nearest master that still rounds to `param`."""
    lift = subnormal_lift(param, dtype)
    magnitude = jnp.maximum(jnp.where(param < 0, -master, master) + lift, 0)
    offset = abs(magnitude).view(jnp.int32) - (abs(param) + lift).view(jnp.int32)
    return jnp.clip(offset, -_reach_towards_zero(param, dtype), _half_gap(dtype) - 1)


def random_offset(param: Array, noise: Array, dtype: np.dtype) -> Array:
    """An offset on either side with equal chance, and uniform over that side's whole reach."""
    offset = random_signed_integer(param, noise, extra_bits(dtype))
    has_double_reach = (offset < 0) & (_reach_towards_zero(param, dtype) > _half_gap(dtype))
    return jnp.where(has_double_reach, 2 * offset + 1, offset)


def random_signed_integer(param: Array, noise: Array, bits: int) -> Array:
    """A uniform integer with this many bits, including the sign, to serve as an offset.

    XLA flushes float32's subnormals to zero, so it is not negative for the smallest normal value.
    """
    offset = noise.view(jnp.int32) >> (32 - bits)
    return jnp.where(abs(param) == np.finfo(np.float32).tiny, jnp.maximum(offset, 0), offset)


def master_with_magnitude(param: Array, magnitude: Array) -> Array:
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
