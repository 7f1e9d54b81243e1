"""The second codec for both moments in one word. Its ratio has a long range.

When gradients fall, `nu` stays high for thousands of steps, and the ratio falls with `mu`. LAMB
scales whatever is left up to a whole step, so a small ratio must be as exact as a large one. Here
the ratio has 4 bits of exponent and only 2 of mantissa. Evenly spread noise makes up for that bit.

What is stored is the ratio plus `_RATIO.least`. So code 0 is a ratio of zero, and small ratios are
evenly spaced like subnormals, at the cost of one addition.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_lamb._backend.fusion import by_platform
from optax_lamb._math.randomness import Dice
from optax_lamb._math.rounding import NEAREST, Noise, with_sign
from optax_lamb._store import packed_word
from optax_lamb._store.buffer_codec import Arrays
from optax_lamb._store.packed_word import LAST_RATIO_CODE, NAN_SCALE_CODE, SCALE, SmallFloat
from optax_lamb._store.registry import register
from optax_lamb._tree import Tree

_RATIO = SmallFloat(1.5 * 2.0**-13, 2)  # Its last code is 10.
_FLOOR = np.float32(2.0**-18)  # An eighth of the ratio of code 1.
# Noise adds to the norm of LAMB's direction, and would so shorten the useful part of its step: by
# 0.3% with no momentum, and by 1.5% at the usual betas. The norm is scaled back by this much.
_SIGNAL = 0.99


class Packed2AdamState(NamedTuple):
    """Takes the place of `optax.ScaleByAdamState` with `moment_dtype="packed2"`.

    Attributes:
        count: int32. The number of steps taken.
        packed2: int16, shaped like the parameters. `convert_state` turns it into `mu` and `nu`.

    >>> optax_lamb.scale_by_adam(moment_dtype="packed2").init(jnp.ones(2))
    Packed2AdamState(count=Array(0, dtype=int32), packed2=Array([0, 0], dtype=int16))
    """

    count: Array  # type: ignore[assignment]  # Hides tuple.count, as in Optax.
    packed2: Tree


@register
class Packed2Moments(packed_word.PackedCodec):
    option = "packed2"
    stored_dtype = np.dtype(np.int16)
    state_class = Packed2AdamState
    # Even noise could fall in step with data that repeats, so it starts anew every so often.
    steps_per_seed = 512

    def decode(self, stored: Arrays, for_norm: bool = False) -> Arrays:
        word = stored[0].astype(jnp.int32)  # Its sign moves up to where a float32 has one.
        ratio_code, scale_code = packed_word.codes_of(word.view(jnp.uint32))
        ratio = _RATIO.value_of(ratio_code) - _RATIO.least
        if for_norm:
            # The floor's sign varies, or it would add to the decay of weights that share a sign.
            floor = jnp.where(word == 0, 0, jnp.where(word & 1, _FLOOR, -_FLOOR))
            ratio = _SIGNAL * ratio + floor
        scale = SCALE.value_of(scale_code)
        scale = jnp.where(scale > packed_word.LARGEST_SCALE, jnp.nan, scale)
        return with_sign(ratio * scale, word), scale * scale

    def encode(self, values: Arrays, dice: Sequence[Dice]) -> Arrays:
        mu, nu = (packed_word.without_derivative(x.astype(jnp.float32)) for x in values)
        ratio, scale = _ratio_and_scale(mu, nu)
        ratio_noise, scale_noise = dice[0].roll_evenly(mu.shape)
        return (_pack(mu, ratio, scale, ratio_noise, _raised(scale_noise)),)

    def store(self, values: Arrays) -> Arrays:
        mu, scale = packed_word.within_range(values)
        scale = jnp.where(jnp.isfinite(mu), scale, jnp.nan)
        return (_pack(mu, abs(mu) / scale, scale, NEAREST, NEAREST),)


def _ratio_and_scale(mu: Array, nu: Array) -> tuple[Array, Array]:
    least = packed_word.least_scale(mu)

    def by_division() -> tuple[Array, Array]:
        scale = jnp.maximum(jnp.sqrt(nu), least)
        return abs(mu) / scale, scale

    def by_inverse_root() -> tuple[Array, Array]:
        """On a GPU, this takes a third of the instructions. On a CPU it is slower."""
        square = jnp.maximum(nu, least**2)
        inverse = lax.rsqrt(square)
        return abs(mu) * inverse, square * inverse

    return by_platform(plain=by_division, gpu=by_inverse_root)


def _pack(mu: Array, ratio: Array, scale: Array, ratio_noise: Noise, scale_noise: Noise) -> Array:
    """The word. Gradients are limited, so only a scale that is not finite gets the last code."""
    scale_code = jnp.minimum(SCALE.code_of(scale.view(jnp.uint32), scale_noise), NAN_SCALE_CODE)
    ratio_code = _RATIO.code_of((ratio + _RATIO.least).view(jnp.uint32), ratio_noise)
    return packed_word.word_of(mu, jnp.minimum(ratio_code, LAST_RATIO_CODE), scale_code, jnp.int16)


def _raised(noise: Array) -> Array:
    """Raises noise near zero by 4%, which makes a small fall of the scale that much less likely.

    A scale falls in proportion to its size, and on its way from one code to the next it has the
    size of the upper one. So with plain noise it would fall too fast, and steps would grow by 12%
    in the 5,000 steps after gradients fall. The upper half of the noise, which decides small
    rises, stays as it is.
    """
    # From the ends of the lower half. It is negative in the upper half.
    distance = jnp.minimum(noise.view(jnp.int32), (NEAREST - noise).view(jnp.int32))
    return noise + 5 * (jnp.maximum(distance, 0).view(jnp.uint32) >> 7)
