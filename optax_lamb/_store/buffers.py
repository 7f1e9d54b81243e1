"""The ways to store buffers: the moments, or the momentum trace."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_lamb._backend.fusion import cast_exact
from optax_lamb._math import rounding
from optax_lamb._math.rounding import HALF_DTYPES, narrow, round_with_noise, wide_dtype
from optax_lamb._tree import dtype_of

Arrays = Sequence[Array]


@dataclasses.dataclass(frozen=True)
class BufferCodec:
    """Keeps each buffer in `dtype`, or as wide as the arithmetic, rounded to nearest."""

    dtype: np.dtype | None = None
    is_random: ClassVar[bool] = False

    @property
    def is_biased(self) -> bool:
        """If so, a step is taken by the buffers as they were before rounding, as in Caffe2."""
        return self.dtype in HALF_DTYPES and not self.is_random

    def dtype_for(self, param: Array, index: int = 0) -> np.dtype:
        """Of a parameter's buffer with this index."""
        if self.dtype is None or jnp.issubdtype(dtype_of(param), jnp.complexfloating):
            return wide_dtype(dtype_of(param))
        return self.dtype

    def limit(self, grad: Array) -> Array:
        """The gradient, within the range that the buffers can follow."""
        return grad

    def decode(self, stored: Arrays, dtype: np.dtype, for_norm: bool) -> tuple[Array, ...]:
        return tuple(x.astype(dtype) for x in stored)

    def encode(self, values: Arrays, seeds: Arrays) -> tuple[Array, ...]:
        return tuple(narrow(x, self.dtype_for(x, i)) for i, x in enumerate(values))


class FirstBuffer(BufferCodec):
    """Keeps only the first buffer in `dtype`, as Optax's `mu_dtype` does."""

    def dtype_for(self, param: Array, index: int = 0) -> np.dtype:
        return wide_dtype(dtype_of(param)) if index else super().dtype_for(param)


class StochasticBuffers(BufferCodec):
    """Rounds to a 16-bit `dtype` without bias."""

    is_random = True

    def encode(self, values: Arrays, seeds: Arrays) -> tuple[Array, ...]:
        def rounded(x: Array, seed: Array) -> Array:
            noise = rounding.random_bits(seed, x.shape)
            x = round_with_noise(x.astype(jnp.float32), self.dtype, noise)
            return cast_exact(x, self.dtype, read_back=True)

        return tuple(values if jnp.iscomplexobj(values[0]) else map(rounded, values, seeds))


def buffer_codec(dtype: np.dtype | None, stochastic: bool = True) -> BufferCodec:
    return (StochasticBuffers if stochastic and dtype in HALF_DTYPES else BufferCodec)(dtype)
