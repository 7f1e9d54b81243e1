"""What kind of number a leaf holds. A leaf may be an array, a shape, or any other object."""

import jax
import jax.numpy as jnp
import numpy as np

from optax_lamb._math.rounding import HALF_DTYPES


def is_array(leaf: object) -> bool:
    """Whether JAX can give it a dtype. Python's numbers count, but a model's functions do not."""
    return hasattr(leaf, "dtype") or isinstance(leaf, int | float | complex)


def dtype_of(leaf: object) -> np.dtype:
    """The dtype that JAX gives an array or a number. NumPy's float64 is usually float32 to it."""
    return jax.typeof(leaf).dtype


def dtype_or_none(leaf: object) -> np.dtype | None:
    return dtype_of(leaf) if is_array(leaf) else None


def is_trainable(leaf: object) -> bool:
    return is_array(leaf) and jnp.issubdtype(dtype_of(leaf), jnp.inexact)


def is_complex(leaf: object) -> bool:
    return is_array(leaf) and jnp.issubdtype(dtype_of(leaf), jnp.complexfloating)


def is_half(leaf: object) -> bool:
    return is_trainable(leaf) and dtype_of(leaf) in HALF_DTYPES


def is_quantized(leaf: object) -> bool:
    """Whether it is a float of 8 bits or fewer. As a parameter, that can only be frozen."""
    return is_trainable(leaf) and dtype_of(leaf).itemsize < 2


def is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)
