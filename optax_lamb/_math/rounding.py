"""Widening to float32, and explicit rounding to the values of a 16-bit dtype.

XLA may drop a narrowing cast that a widening cast follows, so a cast alone does not round. The
`round_*` functions return float32 arrays whose values the 16-bit dtype holds exactly.
"""

import functools
import math
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

HALF_DTYPES = (np.dtype(jnp.bfloat16), np.dtype(jnp.float16))
F16_SMALLEST_NORMAL = 2.0**-14
F16_SMALLEST = 2.0**-24
NEAREST = np.uint32(2**31)  # The noise that rounds to nearest, ties away from zero.


def wide_dtype(dtype: Any) -> np.dtype:
    """The dtype that arithmetic on `dtype` is done in."""
    return np.dtype(np.float32) if dtype in HALF_DTYPES else jax.dtypes.canonicalize_dtype(dtype)


def widen(x: Any) -> Array:
    return jnp.asarray(x, wide_dtype(jnp.result_type(x)))


def narrow(x: Array, dtype: Any) -> Array:
    """`x.astype(dtype)`, with a rounding that XLA cannot drop."""
    if jnp.issubdtype(dtype, jnp.floating) and np.dtype(dtype).itemsize < x.dtype.itemsize:
        x = round_nearest(x.astype(jnp.float32) if dtype == jnp.float16 else x, dtype)
    return x.astype(dtype)


def extra_bits(dtype: Any) -> int:
    """How many more bits of mantissa float32 has."""
    return 23 - jnp.finfo(dtype).nmant


def with_sign(magnitude: Array, x: Array) -> Array:
    """`jnp.copysign` for a float32 that is not negative, in two operations."""
    sign = x.view(jnp.uint32) & np.uint32(2**31)
    return (magnitude.view(jnp.uint32) | sign).view(jnp.float32)


def round_nearest(x: Array, dtype: Any) -> Array:
    """Rounds to nearest, ties to even."""
    if dtype != jnp.float16:
        info = jnp.finfo(dtype)
        return lax.reduce_precision(x, info.nexp, info.nmant)
    # reduce_precision would flush float16's subnormals. Float32 rounds a sum with `shift` instead,
    # whose neighbours are as far apart as those of `x` in float16.
    binade = (x.view(jnp.uint32) & 0x7F800000).view(jnp.float32)
    shift = jnp.clip(binade, F16_SMALLEST_NORMAL, 2.0**15) * 2.0 ** extra_bits(dtype)
    rounded = (abs(x) + shift) - shift
    return pass_gradient(with_sign(jnp.where(rounded >= 2.0**16, jnp.inf, rounded), x), x)


def round_with_noise(x: Array, dtype: Any, noise: Array | np.uint32, finer: Any = 0) -> Array:
    """Adds `noise / 2**32` of a step to the magnitude and truncates. Uniform noise has no bias.

    The result has `finer` more bits of mantissa than `dtype`.
    """
    dropped = np.uint32(extra_bits(dtype)) - finer
    lift = subnormal_lift(x, dtype)
    bits = (abs(x) + lift).view(jnp.uint32) + (noise >> (32 - dropped))
    truncated = (bits >> dropped << dropped).view(jnp.float32) - lift
    return pass_gradient(jnp.where(jnp.isfinite(x), jnp.copysign(truncated, x), x), x)


def subnormal_lift(x: Array, dtype: Any) -> Array | float:
    """What to add to `abs(x)` so that its float32 bits count steps of `dtype` evenly.

    The subnormals of float16 are spaced like its first normal binade, so they are moved there.
    """
    if dtype != jnp.float16:
        return 0.0
    return jnp.where(abs(x) < F16_SMALLEST_NORMAL, np.float32(F16_SMALLEST_NORMAL), np.float32(0))


def rank(magnitude: Array, least_normal: float) -> Array:
    """Float32 bits that count evenly through a narrower float, and on through its subnormals."""
    lifted = magnitude + jnp.maximum(magnitude, least_normal) if least_normal else magnitude
    return lifted.view(jnp.uint32)


def from_rank(bits: Array, least_normal: float) -> Array:
    lifted = bits.view(jnp.float32)
    return jnp.minimum(lifted - least_normal, lifted * 0.5) if least_normal else lifted


@jax.custom_jvp
def pass_gradient(rounded: Array, exact: Array) -> Array:
    """`rounded`, with the derivative of `exact`, as a cast has."""
    return rounded


pass_gradient.defjvp(lambda primals, tangents: (primals[0], tangents[1]))


def step_seed(key: Any, step: Array) -> Array:
    """One uint32 from an integer or a PRNG key, and the step."""
    if isinstance(key, int):
        words: Any = np.array(divmod(key % 2**64, 2**32), np.uint32)
    elif jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        words = jax.random.key_data(key)
    else:  # A raw key, or the array that optax.inject_hyperparams makes of an integer.
        words = jnp.ravel(key).astype(jnp.uint32)
    # Leading zeros change nothing, so every spelling of one integer gives the same seed.
    seed = functools.reduce(lambda seed, word: _mix(seed ^ word), words, jnp.uint32(0))
    return _mix(seed + step.astype(jnp.uint32))


def salt(leaf_name: str, buffer: str) -> np.uint32:
    """What to combine with a step's seed for one buffer of one leaf."""
    return np.uint32(zlib.crc32(f"{buffer}:{leaf_name}".encode()))


def random_bits(seed: Array, shape: tuple[int, ...]) -> Array:
    """A uint32 for each position. At any one position, no two seeds give the same bits.

    A hash of the position fuses into the loop that uses it, in about ten integer operations.
    `jax.random.bits` runs twenty rounds of Threefry.
    """
    counter = seed  # Each seed picks a stretch of one long sequence.
    # Every operation depends on the seed. XLA would lift one that does not out of a training loop,
    # and store its result.
    for axis, size in enumerate(shape):
        index = lax.broadcasted_iota(jnp.uint32, shape, axis)
        if _outnumbers_uint32([size]):  # `index` wraps around, but a float tells the laps apart.
            laps = lax.broadcasted_iota(jnp.float32, shape, axis).view(jnp.uint32)
            counter = _mix(_mix(counter + laps) + index)
        elif _outnumbers_uint32(shape[axis:]):  # Each slice along this axis gets its own stretch.
            counter = _mix(counter + index)
        elif axis == 0:  # Arithmetic on the seed alone would cost a GPU another kernel.
            counter = counter + index
        else:  # An even factor would shift bits of the seed out.
            counter = counter * (jnp.asarray(size, jnp.uint32) | 1) + index
    return _mix(counter)


def _outnumbers_uint32(sizes: Sequence[int]) -> bool:
    """Whether `random_bits` cannot number the positions along these axes in 32 bits."""
    return math.prod(x | 1 for x in sizes if not jax.export.is_symbolic_dim(x)) > 2**32


def _mix(x: Array) -> Array:
    """A bijection on uint32 in which every input bit affects every output bit (lowbias32)."""
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return x ^ (x >> 16)
