"""One parameter with all that a step needs of it, and the types of its arrays."""

import dataclasses
from typing import Any, NamedTuple, Self, dataclass_transform

import jax
import jax.numpy as jnp
from jax import Array

from optax_lamb._math.rounding import HALF_DTYPES


@dataclass_transform(field_specifiers=(dataclasses.field,))
class Record:
    """A dataclass that is a pytree, so that `jit` traces a function once for each kind of it."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_dataclass(dataclasses.dataclass(cls))

    def replace(self, **changes: Any) -> Self:
        return type(self)(**vars(self) | changes)


def static(default: Any) -> Any:
    """A field of a `Record` that is no array."""
    return dataclasses.field(default=default, metadata={"static": True})


class Layout(NamedTuple):
    """Which elements of a leaf share a norm."""

    shape: tuple[int, ...]
    layer_axes: tuple[int, ...]
    axis_names: tuple[Any, ...]  # The mapped axes that it is split over.

    @property
    def summed_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.shape)) if axis not in self.layer_axes)


class Leaf(Record):
    """A parameter and its part of the state, as they are stored."""

    value: Array
    grad: Array | None = None
    residual: Array | None = None
    buffers: tuple[Array, ...] = ()  # The moments, or the trace.
    previous: tuple[Array, ...] = ()  # The old buffers, once they have advanced.
    salts: dict[str, Any] = dataclasses.field(default_factory=dict)  # By the field that they round.
    decays: bool = static(False)
    layout: Layout | None = static(None)  # None if no norm is taken.


class Stepped(NamedTuple):
    """What a step makes of a `Leaf`."""

    update: Any  # For work that only measures, the measure.
    residual: Array | None = None
    buffers: tuple[Array, ...] = ()


def dtype_of(leaf: Any) -> Any:
    """The dtype that JAX gives `leaf`, or None if it is no array."""
    is_array = hasattr(leaf, "dtype") or isinstance(leaf, int | float | complex)
    return jax.typeof(leaf).dtype if is_array else None


def is_trainable(leaf: Any) -> bool:
    dtype = dtype_of(leaf)
    return dtype is not None and jnp.issubdtype(dtype, jnp.inexact)


def is_half(leaf: Any) -> bool:
    return is_trainable(leaf) and dtype_of(leaf) in HALF_DTYPES


def is_quantized(leaf: Any) -> bool:
    """Whether it is a float of 8 bits or fewer, which can only be frozen."""
    return is_trainable(leaf) and dtype_of(leaf).itemsize < 2


def sharded_like(x: Array, model: Any) -> Array:
    """With explicit mesh axes, sharding is part of a type, and types must not change."""
    wanted = jax.typeof(model).sharding
    differs = wanted.mesh.explicit_axes and jax.typeof(x).sharding.spec != wanted.spec
    return jax.sharding.reshard(x, wanted) if differs else x


def on_device(x: Any) -> Any:
    is_on_host = isinstance(x, Array) and jax.typeof(x).memory_space == jax.memory.Space.Host
    return jax.device_put(x, jax.memory.Space.Device) if is_on_host else x


def placed_like(x: Any, model: Any) -> Array:
    """`x` on the devices of `model`, and in its kind of memory."""
    if isinstance(x, jax.core.Tracer) or isinstance(model, jax.core.Tracer):
        return sharded_like(x, model)
    return jax.device_put(x, model.sharding) if getattr(model, "committed", False) else x


def varying_axes(x: Array) -> frozenset[Any]:
    """The manual mesh axes over which `x` differs."""
    aval = jax.typeof(x)
    return aval.manual_axis_type.varying if hasattr(aval, "manual_axis_type") else aval.vma
