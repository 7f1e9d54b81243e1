"""Both of Adam's moments in one uint16 for each element. The bits are part of the format.

The *scale* is `sqrt(nu)`, and the *ratio* is `abs(mu) / scale`, which the betas keep small. From
the top, a word holds:

    1 bit     the sign of `mu`
    6 bits    the ratio, as a float with 3 bits of exponent and 3 of mantissa
    9 bits    the scale, as a float with 6 bits of exponent and 3 of mantissa

The bits of such a small float, read as an integer, are its *code*.
"""

from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_lamb._math import randomness
from optax_lamb._math.formulas import Scalar
from optax_lamb._math.rounding import NEAREST, Noise, from_rank, narrow, rank, with_sign
from optax_lamb._store.buffer_codec import USE_BFLOAT16, Arrays, BufferCodec
from optax_lamb._store.registry import register
from optax_lamb._tree import Tree
from optax_lamb._tree.dtypes import is_traced

_DROPPED = 20  # Of float32's 23 bits of mantissa, the scale and the ratio both keep 3.
_SCALE_BITS = 9
_LAST_SCALE_CODE, _LAST_RATIO_CODE = 510, 63  # The scale's code 511 is left for NaN.
_LEAST_SCALE = 2.0**-43  # The scale is never zero, so that `mu` can always be kept as a ratio.
_LEAST_NORMAL_RATIO, _LARGEST_RATIO = 2.0**-4, 7.5
_LARGEST_GRADIENT = 2.0**20  # This leaves room to round the scale up.
_LARGEST_B1 = 0.99  # Beyond this, `mu` gathers the noise of too many roundings.
_NAN = np.uint16(0xFFFF)


class PackedAdamState(NamedTuple):
    """Takes the place of `optax.ScaleByAdamState` with `moment_dtype="packed"`.

    Attributes:
        count: int32. The number of steps taken.
        moments: uint16, shaped like the parameters. `convert_state` turns it into `mu` and `nu`.

    >>> optax_lamb.scale_by_adam(moment_dtype="packed").init(jnp.ones(2))
    PackedAdamState(count=Array(0, dtype=int32), moments=Array([0, 0], dtype=uint16))
    """

    count: Array  # type: ignore[assignment]  # Hides tuple.count, as in Optax.
    moments: Tree


@register
class PackedMoments(BufferCodec):
    """Rounds the scale and the ratio at random, with different bits of one hash."""

    option = "packed"
    stored_dtype = np.dtype(np.uint16)
    state_class = PackedAdamState
    serves = ("moments",)
    is_random = True
    decodes_slowly = True

    def decode(self, stored: Arrays, for_norm: bool = False) -> Arrays:
        (word,) = stored
        bits = word.astype(jnp.uint32)
        scale = _scale_of(bits & (2**_SCALE_BITS - 1))
        ratio_rank = _bits_of((bits & 0x7FFF) >> _SCALE_BITS, _LEAST_NORMAL_RATIO)
        ratio = from_rank(ratio_rank, _LEAST_NORMAL_RATIO)
        if for_norm:
            # When gradients fade, most ratios round to zero, and LAMB would share its whole step
            # among the few that are left. So in its norm, a zero counts as 1/8 of the least ratio.
            # The word 0 is an element that has never had a gradient, and does count as zero.
            ratio = jnp.where(word == 0, ratio, jnp.maximum(ratio, _LEAST_NORMAL_RATIO / 64))
        mu = with_sign(ratio * scale, (bits << 16).view(jnp.float32))
        return jnp.where(word == _NAN, jnp.nan, mu), scale * scale

    def encode(self, values: Arrays, seeds: Sequence[Array]) -> Arrays:
        mu, nu = (_without_derivative(x.astype(jnp.float32)) for x in values)
        noise = randomness.random_bits(seeds[0], mu.shape)
        # Only an element with no `mu` at all may become the word 0, so the others' scale has a code
        # of at least 1.
        least = jnp.where(mu == 0, np.float32(_LEAST_SCALE), np.float32(1.125 * _LEAST_SCALE))
        scale_bits = _favour_rounding_up(jnp.maximum(jnp.sqrt(nu), least).view(jnp.uint32))
        return (_pack(mu, scale_bits, noise, noise << _DROPPED),)

    def store(self, values: Arrays) -> Arrays:
        mu, nu = (narrow(x, jnp.float32) for x in values)
        scale = jnp.maximum(jnp.sqrt(nu), _LEAST_SCALE)
        # Above the range, both moments shrink together. That keeps their ratio, and so the step.
        shrink = jnp.minimum(1, _scale_of(jnp.uint32(_LAST_SCALE_CODE)) / scale)
        return (_pack(mu * shrink, scale.view(jnp.uint32), NEAREST, NEAREST),)

    def limit_gradient(self, grad: Array) -> Array:
        clipped = jnp.clip(grad, -_LARGEST_GRADIENT, _LARGEST_GRADIENT)
        return jnp.where(jnp.isinf(grad), grad, clipped)  # An overflow must still show.

    def check_betas(self, b1: Scalar, b2: Scalar, grad_averaging: bool) -> None:
        if not grad_averaging:
            raise ValueError(
                f"Packed moments have no room for `grad_averaging=False`. {USE_BFLOAT16}"
            )
        if is_traced(b1) or is_traced(b2):
            return
        # By the Cauchy-Schwarz inequality, the ratio's square can never exceed top / bottom.
        top, bottom = (1 - b1) ** 2 * b2, (1 - b2) * (b2 - b1**2)
        if np.float32(b1) > np.float32(_LARGEST_B1) or top > _LARGEST_RATIO**2 * bottom:
            raise ValueError(
                f"Packed moments cannot serve `b1={b1}` with `b2={b2}`. They need `b1` of at most "
                f"{_LARGEST_B1}, and betas that keep `mu / sqrt(nu)` under {_LARGEST_RATIO}, as "
                f"`b1` from 0.9 to 0.95 does with `b2` from 0.95 to 0.999. {USE_BFLOAT16}"
            )


def _pack(mu: Array, scale_bits: Array, scale_noise: Noise, ratio_noise: Noise) -> Array:
    """The word. The ratio is taken to the scale as it is stored, so that `mu` has no bias."""
    scale_code = jnp.minimum(_code_of(scale_bits, _LEAST_SCALE, scale_noise), _LAST_SCALE_CODE)
    # With `abs` around it, the quotient has one reader. The CPU would store one that has two.
    ratio_rank = rank(abs(mu / _scale_of(scale_code)), _LEAST_NORMAL_RATIO)
    ratio_code = jnp.minimum(
        _code_of(ratio_rank, _LEAST_NORMAL_RATIO, ratio_noise), _LAST_RATIO_CODE
    )
    word = (mu.view(jnp.uint32) >> 31 << 15) | (ratio_code << _SCALE_BITS) | scale_code
    return jnp.where(jnp.isfinite(mu), word.astype(jnp.uint16), _NAN)


def _favour_rounding_up(scale_bits: Array) -> Array:
    """Raises the chance `p` that a scale is rounded up by `7/128 * p * (1 - p)`.

    A step divides by the scale, so noise that has no bias in the scale would lengthen steps: by 14%
    after gradients fall. With this, the scale's logarithm and the steps have almost no bias.
    """
    p = scale_bits >> (_DROPPED - 10) & 1023  # In 1024ths.
    return scale_bits + (7 * p * (1023 - p) >> 7)


def _code_of(bits: Array, least: float, noise: Noise) -> Array:
    """Rounds the bits of a float32 to the code of a small float, whose code 0 is `least`."""
    return (bits - np.float32(least).view(np.uint32) + (noise >> (32 - _DROPPED))) >> _DROPPED


def _bits_of(code: Array, least: float) -> Array:
    """The inverse of `_code_of`."""
    return (code << _DROPPED) + np.float32(least).view(np.uint32)


def _scale_of(code: Array) -> Array:
    return _bits_of(code, _LEAST_SCALE).view(jnp.float32)


@jax.custom_jvp
def _without_derivative(x: Array) -> Array:
    """`x`, but differentiating it raises. JAX would silently give integers a derivative of 0."""
    return x


@_without_derivative.defjvp
def _refuse_derivative(*_: object) -> NoReturn:
    raise TypeError(f"Packed moments are integers, and have no derivative. {USE_BFLOAT16}")
