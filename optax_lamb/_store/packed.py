"""Both of Adam's moments in one uint16, each element on its own. The bits are part of the format.

From the top: the sign of `mu`; the ratio `abs(mu) / scale`, which the betas bound, as a float with
3 bits of exponent and 3 of mantissa; and the scale, `sqrt(nu)`, as a float with 6 and 3.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_lamb._math import rounding
from optax_lamb._math.rounding import NEAREST, from_rank, rank, with_sign
from optax_lamb._store.buffers import Arrays, BufferCodec
from optax_lamb._tree import checks

_DROPPED = 20  # Of float32's 23 bits of mantissa, both parts keep 3.
_SCALE_BITS, _LAST_SCALE, _LAST_RATIO = 9, 510, 63  # The scale's code 511 is left for NaN.
_LEAST_SCALE = 2.0**-43  # There is no zero, so that `mu` can always be kept.
_LEAST_NORMAL_RATIO, _LARGEST_RATIO = 2.0**-4, 7.5
_LARGEST_GRADIENT = 2.0**20  # It leaves the scale room to be rounded up.
_LARGEST_B1 = 0.99  # Beyond it, `mu` gathers the noise of too many roundings.
_NAN = np.uint16(0xFFFF)
INSTEAD = "Use `moment_dtype=jnp.bfloat16`, which takes 2 bytes more."


class PackedMoments(BufferCodec):
    """Rounds both parts stochastically, with different bits of one hash."""

    is_random = True

    def dtype_for(self, param: Array, index: int = 0) -> np.dtype:
        return np.dtype(np.uint16)

    def limit(self, grad: Array) -> Array:
        clipped = jnp.clip(grad, -_LARGEST_GRADIENT, _LARGEST_GRADIENT)
        return jnp.where(jnp.isinf(grad), grad, clipped)

    def decode(self, stored: Arrays, dtype: np.dtype, for_norm: bool) -> tuple[Array, ...]:
        return tuple(x.astype(dtype) for word in stored for x in unpack(word, for_norm))

    def encode(self, values: Arrays, seeds: Arrays) -> tuple[Array, ...]:
        mu, nu = (_constant(x.astype(jnp.float32)) for x in values)
        noise = rounding.random_bits(seeds[0], mu.shape)
        # Only an element with no `mu` at all may become the word 0.
        least = jnp.where(mu == 0, np.float32(_LEAST_SCALE), np.float32(1.125 * _LEAST_SCALE))
        bits = _bent(jnp.maximum(jnp.sqrt(nu), least).view(jnp.uint32))
        return (_pack(mu, bits, noise, noise << _DROPPED),)


def check_packable(b1: Any, b2: Any, grad_averaging: bool) -> None:
    if not grad_averaging:
        raise ValueError(f"Packed moments have no room for `grad_averaging=False`. {INSTEAD}")
    if checks.is_traced(b1) or checks.is_traced(b2):
        return
    # By Cauchy and Schwarz, no gradients make the ratio's square more than `top / bottom`.
    top, bottom = (1 - b1) ** 2 * b2, (1 - b2) * (b2 - b1**2)
    if np.float32(b1) > np.float32(_LARGEST_B1) or top > _LARGEST_RATIO**2 * bottom:
        raise ValueError(
            f"Packed moments cannot serve `b1={b1}` with `b2={b2}`. They need `b1` of at most "
            f"{_LARGEST_B1}, and betas that keep `mu / sqrt(nu)` under {_LARGEST_RATIO}, as `b1` "
            f"from 0.9 to 0.95 does with `b2` from 0.95 to 0.999. {INSTEAD}"
        )


def unpack(word: Array, for_norm: bool = False) -> tuple[Array, Array]:
    """`mu` and `nu`, in float32.

    When gradients fade, most ratios round to zero, and LAMB would share its whole step among the
    few that are left. So in a norm, such a ratio counts as an eighth of the least one.
    """
    bits = word.astype(jnp.uint32)
    scale, code = _scale_of(bits & (2**_SCALE_BITS - 1)), (bits & 0x7FFF) >> _SCALE_BITS
    ratio = from_rank(_bits_of(code, _LEAST_NORMAL_RATIO), _LEAST_NORMAL_RATIO)
    if for_norm:
        ratio = jnp.where(word == 0, ratio, jnp.maximum(ratio, _LEAST_NORMAL_RATIO / 64))
    mu = with_sign(ratio * scale, (bits << 16).view(jnp.float32))
    return jnp.where(word == _NAN, jnp.nan, mu), scale * scale


def pack_nearest(mu: Array, nu: Array) -> Array:
    """For moments from elsewhere. Above the range, their ratio is kept."""
    scale = jnp.maximum(jnp.sqrt(nu), _LEAST_SCALE)
    shrink = jnp.minimum(1, _scale_of(jnp.uint32(_LAST_SCALE)) / scale)
    return _pack(mu * shrink, scale.view(jnp.uint32), NEAREST, NEAREST)


def _pack(mu: Array, scale_bits: Array, for_scale: Any, for_ratio: Any) -> Array:
    """The ratio is to the scale as it is stored, so that `mu` has no bias."""
    low = jnp.minimum(_code(scale_bits, _LEAST_SCALE, for_scale), _LAST_SCALE)
    # With `abs` outside, the quotient has one reader. The CPU would store one that has two.
    ratio_bits = rank(abs(mu / _scale_of(low)), _LEAST_NORMAL_RATIO)
    high = jnp.minimum(_code(ratio_bits, _LEAST_NORMAL_RATIO, for_ratio), _LAST_RATIO)
    word = (mu.view(jnp.uint32) >> 31 << 15) | (high << _SCALE_BITS) | low
    return jnp.where(jnp.isfinite(mu), word.astype(jnp.uint16), _NAN)


def _bent(bits: Array) -> Array:
    """Raises the chance `p` that a scale rounds up by `7/128 * p * (1 - p)`.

    A step divides by the scale, so noise with no bias in the scale would lengthen steps: by 14%
    after gradients fall. With this, its logarithm has almost none, and neither have the steps.
    """
    p = bits >> (_DROPPED - 10) & 1023
    return bits + (7 * p * (1023 - p) >> 7)


def _code(bits: Array, least: float, noise: Any) -> Array:
    """How many floats with a short mantissa lie between `least` and these float32 bits."""
    return (bits - np.float32(least).view(np.uint32) + (noise >> (32 - _DROPPED))) >> _DROPPED


def _bits_of(code: Array, least: float) -> Array:
    return (code << _DROPPED) + np.float32(least).view(np.uint32)


def _scale_of(code: Array) -> Array:
    return _bits_of(code, _LEAST_SCALE).view(jnp.float32)


@jax.custom_jvp
def _constant(x: Array) -> Array:
    return x


@_constant.defjvp
def _refuse_derivative(*_: Any) -> Any:
    raise TypeError(f"Packed moments are integers, and have no derivative. {INSTEAD}")
