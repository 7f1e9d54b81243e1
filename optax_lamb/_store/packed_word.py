"""What both codecs share that keep Adam's two moments in one 16-bit word for each element.

The *scale* is `sqrt(nu)`, and the *ratio* is `abs(mu) / scale`, which the betas keep small. From
the top, a word holds these bits, which are part of the format:

    1 bit     the sign of `mu`
    6 bits    the ratio, as a small float that each codec defines
    9 bits    the scale, as a float with 6 bits of exponent and 3 of mantissa

The bits of such a small float, read as an integer, are its *code*.
"""

from typing import NamedTuple, NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from optax_lamb._math.formulas import Scalar
from optax_lamb._math.rounding import Noise, narrow
from optax_lamb._store.buffer_codec import USE_BFLOAT16, Arrays, BufferCodec
from optax_lamb._tree.dtypes import is_traced

_Bits = TypeVar("_Bits", Array, np.uint32)


class SmallFloat(NamedTuple):
    """A run of consecutive floats that have a short mantissa, numbered from 0."""

    least: float  # The value of code 0.
    mantissa_bits: int

    def code_of(self, bits: Array, noise: Noise) -> Array:
        """Rounds the bits of a float32. The caller must limit the code to the room that it has."""
        rounded = (bits + (noise >> (32 - self._dropped))) >> self._dropped
        return rounded - (self._least_bits >> self._dropped)

    def bits_of(self, code: _Bits) -> _Bits:
        return (code << self._dropped) + self._least_bits

    def value_of(self, code: Array) -> Array:
        return self.bits_of(code).view(jnp.float32)

    @property
    def _dropped(self) -> int:
        return 23 - self.mantissa_bits

    @property
    def _least_bits(self) -> np.uint32:
        return np.float32(self.least).view(np.uint32)


SCALE = SmallFloat(2.0**-43, 3)  # It is never zero, so that `mu` can always be kept as a ratio.
LAST_SCALE_CODE, NAN_SCALE_CODE, LAST_RATIO_CODE = 510, 511, 63
LARGEST_SCALE = float(SCALE.bits_of(np.uint32(LAST_SCALE_CODE)).view(np.float32))
_SCALE_BITS = 9
_LARGEST_RATIO = 7.5  # Both codecs have room for this.
_LARGEST_GRADIENT = 2.0**20  # This leaves room to round the scale up.
_LARGEST_B1 = 0.99  # Beyond this, `mu` gathers the noise of too many roundings.


class PackedCodec(BufferCodec):
    """The limits of a word, which are the same for both codecs.

    LAMB's step has a fixed norm. If nearly all ratios had rounded to zero, the last few elements
    would share that whole step. So `for_norm` gives each ratio a small floor, which counts in the
    norm but not in the step. The word 0, of an element that never had a gradient, gets none.
    """

    serves = ("moments",)
    is_random = True
    decodes_slowly = True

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


def word_of(mu: Array, ratio_code: Array, scale_code: Array, dtype: DTypeLike) -> Array:
    upper = (mu.view(jnp.uint32) >> 31 << 15) | (ratio_code << _SCALE_BITS)
    # If a cast came last, the CPU would compute the word again in each loop that reads it.
    return upper.astype(dtype) | scale_code.astype(dtype)


def codes_of(word: Array) -> tuple[Array, Array]:
    """The codes of the ratio and of the scale, from the lower half of a uint32."""
    return word >> _SCALE_BITS & LAST_RATIO_CODE, word & (2**_SCALE_BITS - 1)


def least_scale(mu: Array) -> Array:
    """Only an element with no `mu` at all may become the word 0. The others' code is at least 1."""
    return jnp.where(mu == 0, np.float32(SCALE.least), np.float32(1.125 * SCALE.least))


def within_range(values: Arrays) -> tuple[Array, Array]:
    """`mu` and the scale, from moments of any size that come from another state."""
    mu, nu = (narrow(x, jnp.float32) for x in values)
    scale = jnp.maximum(jnp.sqrt(nu), SCALE.least)
    # Above the range, both moments shrink together. That keeps their ratio, and so the step.
    return mu * jnp.minimum(1, LARGEST_SCALE / scale), jnp.minimum(scale, LARGEST_SCALE)


@jax.custom_jvp
def without_derivative(x: Array) -> Array:
    """`x`, but differentiating it raises. JAX would silently give integers a derivative of 0."""
    return x


@without_derivative.defjvp
def _refuse_derivative(*_: object) -> NoReturn:
    raise TypeError(f"Packed moments are integers, and have no derivative. {USE_BFLOAT16}")
