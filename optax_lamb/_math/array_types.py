"""What is known of a leaf without its values: its kind of number, and where it lies.

A leaf may be an array, a shape, or any other object.
"""

from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_lamb._base.arrays import HALF_DTYPES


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


def is_key(leaf: object) -> bool:
    """Whether it is a typed PRNG key. A raw `uint32` key cannot be told from data."""
    return is_array(leaf) and jnp.issubdtype(dtype_of(leaf), jax.dtypes.prng_key)


def is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def sharded_like(x: Array, model: Array) -> Array:
    """`x` split like `model` over any explicit mesh axes.

    On those axes the sharding is part of an array's type, and a state's types must not change.
    """
    wanted = jax.typeof(model).sharding
    differs = wanted.mesh.explicit_axes and jax.typeof(x).sharding.spec != wanted.spec
    return jax.sharding.reshard(x, wanted) if differs else x


def on_device(x: Array) -> Array:
    """`x` in device memory, where it must be for arithmetic, if it was offloaded to the host."""
    is_on_host = isinstance(x, Array) and jax.typeof(x).memory_space == jax.memory.Space.Host
    return jax.device_put(x, jax.memory.Space.Device) if is_on_host else x


def placed_like(x: Array, model: Array) -> Array:
    """`x` on the devices of `model`, and in its kind of memory."""
    if is_traced(x) or is_traced(model):
        return sharded_like(x, model)
    return jax.device_put(x, model.sharding) if getattr(model, "committed", False) else x


def is_on_one_device(x: Array) -> bool:
    return jax.typeof(x).sharding.mesh.size <= 1


def varying_axes(x: Array) -> frozenset[Hashable]:
    """The axes of an enclosing `shard_map` along which the shards of `x` differ."""
    aval = jax.typeof(x)
    return aval.manual_axis_type.varying if hasattr(aval, "manual_axis_type") else aval.vma


def varying_along(x: Array, axes: Sequence[Hashable]) -> Array:
    """The same values, with a type that lets them differ along these axes of a `shard_map`."""
    if not (missing := tuple(axis for axis in axes if axis not in varying_axes(x))):
        return x
    if hasattr(jax.lax, "pcast"):
        return jax.lax.pcast(x, missing, to="varying")
    return jax.lax.pvary(x, missing)  # type: ignore[attr-defined]  # Its name in jax 0.8.0.
