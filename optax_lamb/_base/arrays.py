"""Single arrays: their dtype and placement, widening to float32, and rounding to 16 bits.

The tests for a kind of leaf also take a shape, or any other object.

XLA may drop a narrowing cast that a widening cast follows, so a cast alone does not round. The
`round_*` functions return float32 arrays whose values the 16-bit dtype holds exactly.

Two words are used throughout the package. A *ULP* (unit in the last place) is the spacing of the
values of a 16-bit dtype. A *binade* is the range from one power of two to the next, in which that
spacing is constant.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

_Result = TypeVar("_Result")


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


def is_16bit(leaf: object) -> bool:
    return is_trainable(leaf) and dtype_of(leaf) in DTYPES_16BIT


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


def is_on_host(leaf: object) -> bool:
    """Whether it is an array, or the shape of one, that is offloaded to the host's memory."""
    is_placed = isinstance(leaf, Array | jax.ShapeDtypeStruct)
    return is_placed and jax.typeof(leaf).memory_space == jax.memory.Space.Host


def on_device(x: Array) -> Array:
    """`x` in device memory, where it must be for arithmetic."""
    return jax.device_put(x, jax.memory.Space.Device) if is_on_host(x) else x


def on_host(x: Array) -> Array:
    """`x` in the host's memory. A key stays, since its type cannot say that it is there."""
    return x if is_on_host(x) or is_key(x) else jax.device_put(x, jax.memory.Space.Host)


def in_memory_of(x: Array, model: Array) -> Array:
    return on_host(x) if is_on_host(model) else on_device(x)


def elementwise(function: Callable[..., _Result], *arrays: Any) -> _Result:
    """Calls an elementwise `function` on the device, for arrays of one shape in any memory.

    Stacked matrices in the host's memory may be too large for the device. They go through it a
    layer at a time, and the results stay on the host. A scalar result then comes for each layer.
    """

    def is_streamed(x: Array) -> bool:
        return is_on_host(x) and x.ndim > 2 and not is_split_along(x, 0)

    def of_layer(layer: Any) -> Any:
        results = function(*jax.tree.map(on_device, layer))
        return jax.tree.map(lambda x: on_host(x) if x.ndim else x, results)

    if any(map(is_streamed, jax.tree.leaves(arrays))):
        return lax.map(of_layer, arrays)
    return function(*jax.tree.map(on_device, arrays))


def is_split_along(x: Array, axis: int) -> bool:
    """Whether devices have different parts of it. Under `jit`, only explicit axes show that."""
    sharding: Any = jax.typeof(x).sharding if is_traced(x) else getattr(x, "sharding", None)
    names_a_mesh_axis = any(tuple(getattr(sharding, "spec", ()))[axis : axis + 1])
    return names_a_mesh_axis and sharding.shard_shape(x.shape)[axis] != x.shape[axis]


def placed_like(x: Array, model: Array) -> Array:
    """`x` on the devices of `model`, and in its kind of memory."""
    if is_traced(x) or is_traced(model):
        return in_memory_of(sharded_like(x, model), model)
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


DTYPES_16BIT = (np.dtype(jnp.bfloat16), np.dtype(jnp.float16))
F16_SMALLEST_NORMAL = 2.0**-14
F16_SMALLEST = 2.0**-24

Noise = Array | np.uint32  # The share of a ULP, in units of 2**-32, to add before truncating.
NEAREST = np.uint32(2**31)  # Half a ULP: the noise that rounds to nearest, ties away from zero.


def wide_dtype(dtype: DTypeLike) -> np.dtype:
    """The dtype in which to do arithmetic on arrays of `dtype`."""
    return np.dtype(np.float32) if dtype in DTYPES_16BIT else jax.dtypes.canonicalize_dtype(dtype)


def widen(x: ArrayLike) -> Array:
    return jnp.asarray(x, wide_dtype(jnp.result_type(x)))


def narrow(x: Array, dtype: DTypeLike) -> Array:
    """`x.astype(dtype)`, with a rounding that XLA cannot drop."""
    if jnp.issubdtype(dtype, jnp.floating) and np.dtype(dtype).itemsize < x.dtype.itemsize:
        x = round_nearest(x.astype(jnp.float32) if dtype == jnp.float16 else x, dtype)
    return x.astype(dtype)


def extra_bits(dtype: DTypeLike) -> int:
    """How many more bits of mantissa float32 has than `dtype`."""
    return 23 - jnp.finfo(dtype).nmant


def with_sign(magnitude: Array, x: Array) -> Array:
    """`jnp.copysign` in two operations, for a float32 `magnitude`. A negative one stays so."""
    sign = x.view(jnp.uint32) & np.uint32(2**31)
    return (magnitude.view(jnp.uint32) | sign).view(jnp.float32)


def round_nearest(x: Array, dtype: DTypeLike) -> Array:
    """Rounds to nearest, ties to even."""
    if dtype != jnp.float16:
        info = jnp.finfo(dtype)
        return lax.reduce_precision(x, info.nexp, info.nmant)
    # `reduce_precision` would flush float16's subnormals to zero. So we let an addition do the
    # rounding: `shift` is so large that float32 is as coarse there as float16 is at `x`.
    binade = (x.view(jnp.uint32) & 0x7F800000).view(jnp.float32)
    shift = jnp.clip(binade, F16_SMALLEST_NORMAL, 2.0**15) * 2.0 ** extra_bits(dtype)
    rounded = (abs(x) + shift) - shift
    return pass_gradient(with_sign(jnp.where(rounded >= 2.0**16, jnp.inf, rounded), x), x)


def round_with_noise(x: Array, dtype: DTypeLike, noise: Noise, more_bits: Array | int = 0) -> Array:
    """Adds `noise / 2**32` of a ULP to the magnitude and truncates. Uniform noise has no bias.

    With `more_bits`, the result keeps that many bits of mantissa beyond those of `dtype`.
    """
    dropped = np.uint32(extra_bits(dtype)) - more_bits

    def truncated(y: Array) -> Array:
        bits = y.view(jnp.uint32) + (noise >> (32 - dropped))
        return (bits >> dropped << dropped).view(jnp.float32)

    if dtype == jnp.float16:
        lift = subnormal_lift(x, dtype)
        rounded = with_sign(truncated(abs(x) + lift) - lift, x)
    else:
        rounded = truncated(x)
    # Infinity comes through unchanged, but the noise can turn a NaN into a number.
    return pass_gradient(jnp.where(jnp.isnan(x), x, rounded), x)


def subnormal_lift(x: Array, dtype: DTypeLike) -> Array | float:
    """What to add to `abs(x)` so that a ULP of `dtype` is a fixed number of float32 bits there.

    That already holds everywhere but among float16's subnormals. They have the same ULP as its
    first normal binade, so they are moved up into it.
    """
    if dtype != jnp.float16:
        return 0.0
    return jnp.where(abs(x) < F16_SMALLEST_NORMAL, np.float32(F16_SMALLEST_NORMAL), np.float32(0))


@jax.custom_jvp
def pass_gradient(rounded: Array, exact: Array) -> Array:
    """`rounded`, with the derivative of `exact`. A cast has that too, but bit operations do not."""
    return rounded


pass_gradient.defjvp(lambda primals, tangents: (primals[0], tangents[1]))
