"""Where an array lies: on which devices, split in which way, and in which kind of memory."""

from collections.abc import Hashable

import jax
from jax import Array

from optax_lamb._tree.dtypes import is_traced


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
