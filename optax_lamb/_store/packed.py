"""The first codec for both moments in one word. Its ratio is fine, but has a short range.

The ratio is a float with 3 bits of exponent and 3 of mantissa, so it has no value between 0 and
1/128. That is harmless to AdamW. LAMB needs the range of `packed2`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_lamb._math.randomness import Dice
from optax_lamb._math.rounding import NEAREST, Noise, from_rank, rank, with_sign
from optax_lamb._store import packed_word
from optax_lamb._store.buffer_codec import Arrays
from optax_lamb._store.packed_word import LAST_RATIO_CODE, LAST_SCALE_CODE, SCALE, SmallFloat
from optax_lamb._store.registry import register
from optax_lamb._tree import Tree

_RANK = SmallFloat(2.0**-4, 3)  # Of the ratio, whose values below `_RANK.least` are subnormal.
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
class PackedMoments(packed_word.PackedCodec):
    """Rounds the scale and the ratio at random, with different bits of one hash."""

    option = "packed"
    stored_dtype = np.dtype(np.uint16)
    state_class = PackedAdamState
    warning_with_norms = (
        'With `moment_dtype="packed"`, LAMB steps mostly on rounding noise after gradients fall '
        '100-fold. Use `moment_dtype="packed2"`, which `convert_state` can move a run to.'
    )

    def decode(self, stored: Arrays, for_norm: bool = False) -> Arrays:
        (word,) = stored
        bits = word.astype(jnp.uint32)
        ratio_code, scale_code = packed_word.codes_of(bits)
        ratio = from_rank(_RANK.bits_of(ratio_code), _RANK.least)
        scale = SCALE.value_of(scale_code)
        if for_norm:
            ratio = jnp.where(word == 0, ratio, jnp.maximum(ratio, _RANK.least / 64))
        mu = with_sign(ratio * scale, (bits << 16).view(jnp.float32))
        return jnp.where(word == _NAN, jnp.nan, mu), scale * scale

    def encode(self, values: Arrays, dice: Sequence[Dice]) -> Arrays:
        mu, nu = (packed_word.without_derivative(x.astype(jnp.float32)) for x in values)
        noise = dice[0].roll(mu.shape)
        scale = jnp.maximum(jnp.sqrt(nu), packed_word.least_scale(mu))
        return (_pack(mu, _favour_rounding_up(scale), noise, noise << 20),)

    def store(self, values: Arrays) -> Arrays:
        mu, scale = packed_word.within_range(values)
        return (_pack(mu, scale.view(jnp.uint32), NEAREST, NEAREST),)


def _pack(mu: Array, scale_bits: Array, scale_noise: Noise, ratio_noise: Noise) -> Array:
    """The word. The ratio is taken to the scale as it is stored, so that `mu` has no bias."""
    scale_code = jnp.minimum(SCALE.code_of(scale_bits, scale_noise), LAST_SCALE_CODE)
    # With `abs` around it, the quotient has one reader. The CPU would store one that has two.
    ratio_rank = rank(abs(mu / SCALE.value_of(scale_code)), _RANK.least)
    ratio_code = jnp.minimum(_RANK.code_of(ratio_rank, ratio_noise), LAST_RATIO_CODE)
    word = packed_word.word_of(mu, ratio_code, scale_code, jnp.uint16)
    return jnp.where(jnp.isfinite(mu), word, _NAN)


def _favour_rounding_up(scale: Array) -> Array:
    """The scale's bits, with the chance `p` that they round up raised by `7/128 * p * (1 - p)`.

    A step divides by the scale, so noise that has no bias in the scale would lengthen steps: by 14%
    after gradients fall. With this, the scale's logarithm and the steps have almost no bias.
    """
    bits = scale.view(jnp.uint32)
    p = bits >> 10 & 1023  # In 1024ths: the first ten of the twenty bits that are dropped.
    return bits + (7 * p * (1023 - p) >> 7)
