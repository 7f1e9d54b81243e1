"""The base of all ways to store *buffers*, and the ways that keep each as an array of floats.

Buffers are Adam's moments and SGD's trace.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_lamb._base.arrays import (
    DTYPES_16BIT,
    dtype_of,
    is_complex,
    narrow,
    round_with_noise,
    wide_dtype,
)
from optax_lamb._base.formulas import Scalar
from optax_lamb._base.randomness import NoiseSource
from optax_lamb._base.xla_hints import cast_buffer

Arrays = tuple[Array, ...]
USE_BFLOAT16 = "Use `moment_dtype=jnp.bfloat16`, which takes 2 bytes more."


@dataclasses.dataclass(frozen=True)
class BufferCodec:
    """The base of the buffer codecs. By itself it rounds each buffer to nearest in `stored_dtype`.

    Most codecs keep each buffer in an array of its own, and must then treat each one alike. A codec
    with a `state_class` keeps both of Adam's moments in one array. That class is a named tuple of
    `count` and the array, and takes the place of `optax.ScaleByAdamState`.
    """

    option: ClassVar[str]  # The value of `moment_dtype` or `momentum_dtype` that asks for it.
    stored_dtype: ClassVar[np.dtype]
    state_class: ClassVar[Any] = None
    serves: ClassVar[tuple[str, ...]] = ("moments", "trace")
    is_random: ClassVar[bool] = False  # Whether `encode` needs noise.
    steps_per_seed: ClassVar[int] = 1  # More than 1 for `NoiseSource.draw_pair`.
    decodes_slowly: ClassVar[bool] = False  # In so many operations that XLA is loath to fuse them.

    def decode(self, stored: Arrays, for_norm: bool = False) -> Arrays:
        """The buffers, in any floating-point dtype. `for_norm` is true in LAMB's first pass."""
        return stored

    def encode(self, values: Arrays, noise_source: Sequence[NoiseSource]) -> Arrays:
        """The arrays to keep after a step. A random codec gets a noise source for each of them."""
        return self.store(values)

    def store(self, values: Arrays) -> Arrays:
        """The arrays that come closest to `values`, outside a step."""
        return tuple(narrow(x, self.dtype_for(x, i)) for i, x in enumerate(values))

    def dtype_for(self, param: Array, index: int) -> np.dtype:
        """The dtype of the array at this index among those that it keeps for `param`."""
        return self.stored_dtype

    def for_param(self, param: Array) -> "BufferCodec":
        """The codec to use for one leaf. Complex numbers are never narrowed."""
        return WIDE if is_complex(param) else self

    def without_noise(self) -> "BufferCodec":
        """The codec with the same arrays that rounds to nearest, or this one if there is none."""
        return self

    def limit_gradient(self, grad: Array) -> Array:
        """The gradient, within the range that the stored buffers can follow."""
        return grad

    def check_betas(self, b1: Scalar, b2: Scalar, grad_averaging: bool) -> None:
        """Raises if it cannot hold the moments that these options of Adam's give."""

    @property
    def is_biased(self) -> bool:
        """If so, the step is computed from the buffers before they are rounded, as in Caffe2."""
        return False


@dataclasses.dataclass(frozen=True)
class NearestBuffers(BufferCodec):
    """Rounds to nearest in any `dtype`. None is the dtype of the parameter's arithmetic."""

    dtype: np.dtype | None = None

    def dtype_for(self, param: Array, index: int) -> np.dtype:
        return wide_dtype(dtype_of(param)) if self.dtype is None else self.dtype

    @property
    def is_biased(self) -> bool:
        return self.dtype in DTYPES_16BIT


WIDE = NearestBuffers()  # The default, which loses nothing.


class Float32Buffers(BufferCodec):
    """It differs from the default only for float64 parameters."""

    option = "float32"
    stored_dtype = np.dtype(np.float32)


class _StochasticBuffers(BufferCodec):
    """Rounds to 16 bits at random. Rounded to nearest, a slowly moving average would stall."""

    is_random = True

    def encode(self, values: Arrays, noise_source: Sequence[NoiseSource]) -> Arrays:
        def rounded(x: Array, own_source: NoiseSource) -> Array:
            x = round_with_noise(x.astype(jnp.float32), self.stored_dtype, own_source.draw(x.shape))
            return cast_buffer(x, self.stored_dtype)

        return tuple(map(rounded, values, noise_source))

    def without_noise(self) -> BufferCodec:
        return NearestBuffers(self.stored_dtype)


class Bfloat16Buffers(_StochasticBuffers):
    option = "bfloat16"
    stored_dtype = np.dtype(jnp.bfloat16)


class Float16Buffers(_StochasticBuffers):
    option = "float16"
    stored_dtype = np.dtype(jnp.float16)
    serves = ("trace",)  # Adam's second moment would underflow.


class NearestFirstBuffer(NearestBuffers):
    """Narrows only the first buffer, as Optax's `mu_dtype` does."""

    def dtype_for(self, param: Array, index: int) -> np.dtype:
        return WIDE.dtype_for(param, index) if index else super().dtype_for(param, index)
