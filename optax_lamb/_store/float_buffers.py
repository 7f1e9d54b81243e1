"""The buffer codecs that keep each buffer as an ordinary array of floats."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_lamb._backend.fusion import cast_buffer
from optax_lamb._math.randomness import Dice
from optax_lamb._math.rounding import round_with_noise
from optax_lamb._store.buffer_codec import WIDE, Arrays, BufferCodec, NearestBuffers
from optax_lamb._store.registry import register


@register
class Float32Buffers(BufferCodec):
    """It differs from the default only for float64 parameters."""

    option = "float32"
    stored_dtype = np.dtype(np.float32)


class _StochasticBuffers(BufferCodec):
    """Rounds to 16 bits at random. Rounded to nearest, a slowly moving average would stall."""

    is_random = True

    def encode(self, values: Arrays, dice: Sequence[Dice]) -> Arrays:
        def rounded(x: Array, own_dice: Dice) -> Array:
            x = round_with_noise(x.astype(jnp.float32), self.stored_dtype, own_dice.roll(x.shape))
            return cast_buffer(x, self.stored_dtype)

        return tuple(map(rounded, values, dice))

    def without_noise(self) -> BufferCodec:
        return NearestBuffers(self.stored_dtype)


@register
class Bfloat16Buffers(_StochasticBuffers):
    option = "bfloat16"
    stored_dtype = np.dtype(jnp.bfloat16)


@register
class Float16Buffers(_StochasticBuffers):
    option = "float16"
    stored_dtype = np.dtype(jnp.float16)
    serves = ("trace",)  # Adam's second moment would underflow.


class NearestFirstBuffer(NearestBuffers):
    """Narrows only the first buffer, as Optax's `mu_dtype` does."""

    def dtype_for(self, param: Array, index: int) -> np.dtype:
        return WIDE.dtype_for(param, index) if index else super().dtype_for(param, index)
