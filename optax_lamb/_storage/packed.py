"""Both of Adam's moments in one 16-bit word for each element.

The *scale* is `sqrt(nu)`, and the *ratio* is `abs(mu) / scale`, which the betas keep small. From
the top, a word holds these bits, which are part of the format:

    1 bit     the sign of `mu`
    6 bits    the ratio, as a float with 4 bits of exponent and 2 of mantissa
    9 bits    the scale, as a float with 6 bits of exponent and 3 of mantissa

The bits of such a small float, read as an integer, are its *code*.

When gradients fall, `nu` stays high for thousands of steps, and the ratio falls with `mu`. LAMB
scales whatever is left up to a whole step, so a small ratio must be as exact as a large one. That
is why the ratio spends its bits on range. What is stored is the ratio plus `_RATIO.least`. So code
0 is a ratio of zero, and small ratios are evenly spaced like subnormals.
"""

from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_lamb._base.arrays import NEAREST, Noise, is_traced, narrow, with_sign
from optax_lamb._base.formulas import Scalar
from optax_lamb._base.randomness import NoiseSource
from optax_lamb._base.xla_hints import by_platform
from optax_lamb._format import Packed2AdamState, PackedAdamState
from optax_lamb._storage.buffers import USE_BFLOAT16, Arrays, BufferCodec


class SmallFloat(NamedTuple):
    """A run of consecutive floats that have a short mantissa, numbered from 0."""

    least: float  # The value of code 0.
    mantissa_bits: int

    def code_of(self, value: Array, noise: Noise) -> Array:
        """Rounds a float32. The caller must limit the code to the room that it has."""
        rounded = (value.view(jnp.uint32) + (noise >> (32 - self._dropped))) >> self._dropped
        return rounded - (self._least_bits >> self._dropped)

    def value_of(self, code: Array) -> Array:
        return ((code << self._dropped) + self._least_bits).view(jnp.float32)

    @property
    def _dropped(self) -> int:
        return 23 - self.mantissa_bits

    @property
    def _least_bits(self) -> np.uint32:
        return np.float32(self.least).view(np.uint32)


_SCALE = SmallFloat(2.0**-43, 3)  # It is never zero, so that `mu` can always be kept as a ratio.
_RATIO = SmallFloat(1.5 * 2.0**-13, 2)
_SCALE_BITS, _NAN_SCALE_CODE, _LAST_RATIO_CODE = 9, 511, 63
_LARGEST_SCALE = 1.75 * 2.0**20  # The value of code 510.
_LARGEST_RATIO = 10  # The value of the last code, with `_RATIO.least` in it.
_LARGEST_GRADIENT = 2.0**20  # The last power of two that leaves room to round the scale up.
_FLOOR = np.float32(2.0**-18)  # An eighth of the least ratio, so it adds nothing beside a real one.
_LARGEST_B1 = 0.99  # Beyond this, `mu` gathers the noise of too many roundings to steer LAMB.


class Packed2Moments(BufferCodec):
    """Rounds the ratio and the scale at random.

    The ratio changes by a code or so in each step, and any pattern in its noise would give the
    steps of rare gradients a bias. The scale changes seldom. With independent noise it would wander
    far while gradients fall, and turn LAMB's step away from float32's. So its noise is stratified.
    """

    option = "packed2"
    stored_dtype = np.dtype(np.int16)
    state_class = Packed2AdamState
    serves = ("moments",)
    is_random = True
    decodes_slowly = True
    # At b2 = 0.999 a scale falls by a code about every 180 steps, so a seed spans several falls.
    steps_per_seed = 512

    def decode(self, stored: Arrays, for_norm: bool = False) -> Arrays:
        word = stored[0].astype(jnp.int32)  # Its sign moves up to where a float32 has one.
        ratio_code, scale = _ratio_code_and_scale(word)
        ratio = _RATIO.value_of(ratio_code) - _RATIO.least
        if for_norm:
            # LAMB's step has a fixed norm. If nearly all ratios had rounded to zero, the last few
            # elements would share that whole step. So in the norm alone, each ratio has a floor,
            # unless its element never had a gradient. The floor's sign varies, or it would add to
            # the decay of weights that share a sign.
            ratio += jnp.where(word == 0, 0, jnp.where(word & 1, _FLOOR, -_FLOOR))
        return with_sign(ratio * scale, word), scale * scale

    def encode(self, values: Arrays, noise_source: Sequence[NoiseSource]) -> Arrays:
        mu, nu = (_without_derivative(x.astype(jnp.float32)) for x in values)
        ratio, scale = _ratio_and_scale(mu, nu)
        ratio_noise, scale_noise = noise_source[0].draw_pair(mu.shape, self.steps_per_seed)
        return (_pack(mu, ratio, scale, ratio_noise, _debias_scale_noise(scale_noise)),)

    def store(self, values: Arrays) -> Arrays:
        mu, nu = (narrow(x, jnp.float32) for x in values)
        scale = jnp.maximum(jnp.sqrt(nu), _SCALE.least)
        # Above the range, both moments shrink together. That keeps their ratio, and so the step.
        ratio, scale = abs(mu) / scale, jnp.minimum(scale, _LARGEST_SCALE)
        scale = jnp.where(jnp.isfinite(mu), scale, jnp.nan)
        return (_pack(mu, ratio, scale, NEAREST, NEAREST),)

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
                f"`b1` from 0.85 to 0.95 does with `b2` from 0.95 to 0.999. {USE_BFLOAT16}"
            )


def _ratio_and_scale(mu: Array, nu: Array) -> tuple[Array, Array]:
    # Only an element with no `mu` at all may become the word 0. The others get code 1 at least.
    least = jnp.where(mu == 0, np.float32(_SCALE.least), np.float32(1.125 * _SCALE.least))

    def by_division() -> tuple[Array, Array]:
        scale = jnp.maximum(jnp.sqrt(nu), least)
        return abs(mu) / scale, scale

    def by_inverse_root() -> tuple[Array, Array]:
        """On a GPU, this takes a third of the instructions. On a CPU it is slower."""
        square = jnp.maximum(nu, least**2)
        inverse = lax.rsqrt(square)
        return abs(mu) * inverse, square * inverse

    return by_platform(plain=by_division, gpu=by_inverse_root)


def _debias_scale_noise(noise: Array) -> Array:
    """Raises noise near zero by `k = 1/16`, so that a small fall of the scale is that much rarer.

    A step divides by the scale, and noise with no bias in a divisor lengthens the quotient. Let `g`
    be the share by which a scale falls from one code to the next, which is 0.09 on average. With
    independent noise there are two errors, to first order and whatever `b2` is:

    - While gradients fall, each such fall raises the scale's inverse by `g * (1 + g)`. So steps
      grow too long by `g - k`, for each factor of e that the scale loses.
    - With rare gradients, `nu` only ever falls by rounding. It settles `k + g / 2` too high, with a
      relative variance of `g`. Its inverse root, and so the step, is then `k / 2 - g / 8` short.

    They are equal for `k = 3/4 * g`, at 2%. A sixteenth is the nearest that one shift gives. Where
    stratified noise takes the variance away, `k = g / 2` would be exact, and both are under 2%.

    The upper half of the noise, which decides small rises, stays as it is.
    """
    # From the ends of the lower half. It is negative in the upper half.
    distance = jnp.minimum(noise.view(jnp.int32), (NEAREST - noise).view(jnp.int32))
    return noise + (jnp.maximum(distance, 0).view(jnp.uint32) >> 4)


def _pack(mu: Array, ratio: Array, scale: Array, ratio_noise: Noise, scale_noise: Noise) -> Array:
    """The word. Gradients are limited, so only a scale that is not finite gets the last code."""
    scale_code = jnp.minimum(_SCALE.code_of(scale, scale_noise), _NAN_SCALE_CODE)
    ratio_code = jnp.minimum(_RATIO.code_of(ratio + _RATIO.least, ratio_noise), _LAST_RATIO_CODE)
    upper = (mu.view(jnp.uint32) >> 31 << 15) | (ratio_code << _SCALE_BITS)
    # If a cast came last, the CPU would compute the word again in each loop that reads it.
    return upper.astype(jnp.int16) | scale_code.astype(jnp.int16)


def _ratio_code_and_scale(word: Array) -> tuple[Array, Array]:
    """Reads them from a word that has been widened to an int32."""
    bits = word.view(jnp.uint32)
    scale = _SCALE.value_of(bits & (2**_SCALE_BITS - 1))
    return bits >> _SCALE_BITS & _LAST_RATIO_CODE, jnp.where(scale > _LARGEST_SCALE, jnp.nan, scale)


@jax.custom_jvp
def _without_derivative(x: Array) -> Array:
    """`x`, but differentiating it raises. JAX would silently give integers a derivative of 0."""
    return x


@_without_derivative.defjvp
def _refuse_derivative(*_: object) -> NoReturn:
    raise TypeError(f"Packed moments are integers, and have no derivative. {USE_BFLOAT16}")


class SavedPackedMoments(BufferCodec):
    """Only opens earlier releases' states, whose ratio has 3 bits of exponent and 3 of mantissa."""

    option = "packed"
    stored_dtype = np.dtype(np.uint16)
    state_class = PackedAdamState
    serves = ("moments",)

    def decode(self, stored: Arrays, for_norm: bool = False) -> Arrays:
        word = stored[0].view(jnp.int16).astype(jnp.int32)
        code, scale = _ratio_code_and_scale(word)
        ratio = jnp.where(code < 8, code / np.float32(128), SmallFloat(2.0**-5, 3).value_of(code))
        return with_sign(ratio * scale, word), scale * scale

    def store(self, values: Arrays) -> Arrays:
        raise ValueError(
            '`moment_dtype="packed"` only opens saved states. Restore the run into this '
            "optimizer's `init`, and go on with `params, state = optax_lamb.convert_state(state, "
            'params, tx)`, where `tx` has `moment_dtype="packed2"`.'
        )
