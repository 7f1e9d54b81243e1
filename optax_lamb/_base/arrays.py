"""Widening to float32, and explicit rounding to the values of a 16-bit dtype.

XLA may drop a narrowing cast that a widening cast follows, so a cast alone does not round. The
`round_*` functions return float32 arrays whose values the 16-bit dtype holds exactly.

Two words are used throughout the package. A *gap* is the distance between neighbouring values of a
16-bit dtype. A *binade* is the range from one power of two to the next, where all gaps are equal.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

HALF_DTYPES = (np.dtype(jnp.bfloat16), np.dtype(jnp.float16))
F16_SMALLEST_NORMAL = 2.0**-14
F16_SMALLEST = 2.0**-24

Noise = Array | np.uint32  # The share of a gap, in units of 2**-32, to add before truncating.
NEAREST = np.uint32(2**31)  # Half a gap: the noise that rounds to nearest, ties away from zero.


def wide_dtype(dtype: DTypeLike) -> np.dtype:
    """The dtype in which to do arithmetic on arrays of `dtype`."""
    return np.dtype(np.float32) if dtype in HALF_DTYPES else jax.dtypes.canonicalize_dtype(dtype)


def widen(x: ArrayLike) -> Array:
    return jnp.asarray(x, wide_dtype(jnp.result_type(x)))


def narrow(x: Array, dtype: DTypeLike) -> Array:
    """`x.astype(dtype)`, with a rounding that XLA cannot drop."""
    if jnp.issubdtype(dtype, jnp.floating) and np.dtype(dtype).itemsize < x.dtype.itemsize:
        x = round_nearest(x.astype(jnp.float32) if dtype == jnp.float16 else x, dtype)
    return x.astype(dtype)


def extra_bits(dtype: DTypeLike) -> int:
    """How many more bits of mantissa float32 has than `dtype`."""
    return 23 - jnp.finfo(dtype).nmant


def with_sign(magnitude: Array, x: Array) -> Array:
    """`jnp.copysign` in two operations, for a float32 `magnitude`. A negative one stays so."""
    sign = x.view(jnp.uint32) & np.uint32(2**31)
    return (magnitude.view(jnp.uint32) | sign).view(jnp.float32)


def round_nearest(x: Array, dtype: DTypeLike) -> Array:
    """Rounds to nearest, ties to even."""
    if dtype != jnp.float16:
        info = jnp.finfo(dtype)
        return lax.reduce_precision(x, info.nexp, info.nmant)
    # `reduce_precision` would flush float16's subnormals to zero. So we let an addition do the
    # rounding: `shift` is so large that float32 is as coarse there as float16 is at `x`.
    binade = (x.view(jnp.uint32) & 0x7F800000).view(jnp.float32)
    shift = jnp.clip(binade, F16_SMALLEST_NORMAL, 2.0**15) * 2.0 ** extra_bits(dtype)
    rounded = (abs(x) + shift) - shift
    return pass_gradient(with_sign(jnp.where(rounded >= 2.0**16, jnp.inf, rounded), x), x)


def round_with_noise(x: Array, dtype: DTypeLike, noise: Noise, more_bits: Array | int = 0) -> Array:
    """Adds `noise / 2**32` of a gap to the magnitude and truncates. Uniform noise has no bias.

    With `more_bits`, the result keeps that many bits of mantissa beyond those of `dtype`.
    """
    dropped = np.uint32(extra_bits(dtype)) - more_bits

    def truncated(y: Array) -> Array:
        bits = y.view(jnp.uint32) + (noise >> (32 - dropped))
        return (bits >> dropped << dropped).view(jnp.float32)

    if dtype == jnp.float16:
        lift = subnormal_lift(x, dtype)
        rounded = with_sign(truncated(abs(x) + lift) - lift, x)
    else:
        rounded = truncated(x)
    # Infinity comes through unchanged, but the noise can turn a NaN into a number.
    return pass_gradient(jnp.where(jnp.isnan(x), x, rounded), x)


def subnormal_lift(x: Array, dtype: DTypeLike) -> Array | float:
    """What to add to `abs(x)` so that a gap of `dtype` is a fixed number of float32 bits there.

    That already holds everywhere but among float16's subnormals. They have the same gap as its
    first normal binade, so they are moved up into it.
    """
    if dtype != jnp.float16:
        return 0.0
    return jnp.where(abs(x) < F16_SMALLEST_NORMAL, np.float32(F16_SMALLEST_NORMAL), np.float32(0))


@jax.custom_jvp
def pass_gradient(rounded: Array, exact: Array) -> Array:
    """`rounded`, with the derivative of `exact`. A cast has that too, but bit operations do not."""
    return rounded


pass_gradient.defjvp(lambda primals, tangents: (primals[0], tangents[1]))
