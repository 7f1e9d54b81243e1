"""Operations that change no value, but steer what XLA computes together in one loop."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import layout

from optax_lamb._base.arrays import (
    DTYPES_16BIT,
    is_traced,
    on_device,
    pass_gradient,
    round_nearest,
    sharded_like,
    varying_axes,
    widen,
)

_Result = TypeVar("_Result")

# Returns its arrays unchanged, but XLA can neither fold them nor tell that they equal others.
opaque = lax.optimization_barrier
# True while a step is traced only to be read. The tuned versions below make leaves wait for one
# another, which would look as if they were combined. `jit` keeps the traces for each value apart.
TRACING_FOR_ANALYSIS = jax.make_user_context(False)


def together(*trees: Any) -> Any:
    """The same trees, of which none is ready until all are.

    To `shard_map`, each array of a barrier differs between replicas if any does. So arrays that
    differ along other axes get a barrier of their own.
    """
    arrays, structure = jax.tree.flatten(trees)
    groups: dict[frozenset[Hashable], dict[int, Array]] = {}
    for index, x in enumerate(arrays):
        groups.setdefault(varying_axes(x), {})[index] = x
    ready = {index: x for group in groups.values() for index, x in opaque(group).items()}
    return jax.tree.unflatten(structure, [ready[index] for index in range(len(arrays))])


def by_platform(
    plain: Callable[[], _Result],
    cpu: Callable[[], _Result] | None = None,
    accelerator: Callable[[], _Result] | None = None,
    gpu: Callable[[], _Result] | None = None,
) -> _Result:
    """Calls the version for the platform that the program is compiled for, or else `plain`.

    An accelerator is a GPU or a TPU. The platform is not known while JAX traces, so all versions
    are traced.
    """
    if TRACING_FOR_ANALYSIS.value:
        return plain()
    tuned = {"cpu": cpu, "cuda": gpu or accelerator, "rocm": gpu or accelerator, "tpu": accelerator}
    return lax.platform_dependent(default=plain, **{k: f for k, f in tuned.items() if f})


def following_sharding(x: Array, model: Array) -> Array:
    """`x`, which under `jit` takes on the sharding that `model` has on automatic mesh axes.

    Such a sharding spreads only along the flow of data. So `x` is made to depend on `model` by a
    select that never picks it, which XLA removes once it has settled the shardings.
    """
    if not is_traced(model):
        return x
    return jnp.where(False, sharded_like(on_device(model).astype(x.dtype), x), x)


def not_before(x: Array, other: Array) -> Array:
    """`x`, which a GPU cannot finish until it has `other`, an array of the same type.

    It depends on `other` element by element, so it needs no kernel and no collective of its own.
    """
    return by_platform(plain=lambda: x, gpu=lambda: jnp.where(opaque(False), other, x))


def own_copy(x: Array) -> Array:
    """`x`, in a new buffer on a GPU. XLA would remove a plain copy."""
    return not_before(x, jnp.zeros_like(x))


def in_row_major(x: Array) -> Array:
    """`x`, which a GPU lays out in the usual order, as it does the parameters and the state.

    If `x` was computed transposed, XLA would carry that order on into the encoding of the master
    and the moment, and keep a transposed copy of each. `jax.export` refuses this by default.
    """
    if jax.__version_info__ < (0, 12):  # It makes no such copies, and would gather a split `x`.
        return x
    usual = layout.Layout(tuple(range(x.ndim)))
    return by_platform(plain=lambda: x, gpu=lambda: layout.with_layout_constraint(x, usual))


def zeros_like(leaf: Array, dtype: np.dtype) -> Array:
    """Zeros that are sharded like `leaf`, on any kind of mesh axes."""
    leaf = on_device(leaf)
    return following_sharding(jnp.zeros_like(leaf, dtype), leaf)


def widen_exactly(x: Array) -> Array:
    """Widens the value that a 16-bit array has in memory.

    If `x` was computed in this program, a plain cast may return the unrounded float32 behind it.
    """
    if x.dtype not in DTYPES_16BIT:
        return widen(x)
    return by_platform(
        plain=lambda: round_nearest(widen(x), x.dtype),
        # On a CPU a barrier is free. It also makes the loop that writes a residual read the new
        # parameter. If that loop read the old one, XLA would have to copy every parameter first.
        cpu=lambda: widen(opaque(x)),
        # On a GPU a barrier would split one kernel in two.
        gpu=(lambda: _shift_to_float32(x)) if x.dtype == jnp.bfloat16 else None,
    )


def round_quickly(x: Array, dtype: np.dtype) -> Array:
    """`round_nearest`, which a GPU does in two instructions in place of six, by its own cast."""
    if dtype != jnp.bfloat16:
        return round_nearest(x, dtype)
    return by_platform(
        plain=lambda: round_nearest(x, dtype), gpu=lambda: _shift_to_float32(x.astype(dtype))
    )


def cast_buffer(x: Array, dtype: np.dtype) -> Array:
    """Casts a new buffer whose values `dtype` holds exactly, and which the step then reads back.

    A GPU would see through a cast, use `x` in its place, and store all 32 bits for that. On a CPU,
    the shift upsets the fusion.
    """
    if dtype != jnp.bfloat16:
        return x.astype(dtype)
    return by_platform(plain=lambda: x.astype(dtype), accelerator=lambda: _shift_to_bfloat16(x))


def _shift_to_bfloat16(x: Array) -> Array:
    """A bfloat16 is the upper half of a float32."""
    upper_half = (x.view(jnp.uint32) >> 16).astype(jnp.uint16)
    return pass_gradient(upper_half.view(jnp.bfloat16), x.astype(jnp.bfloat16))


def _shift_to_float32(x: Array) -> Array:
    """The other way. It reads the bits of `x`, so XLA cannot drop the cast that made them."""
    return pass_gradient((x.view(jnp.uint16).astype(jnp.uint32) << 16).view(jnp.float32), widen(x))


def compute_once(x: Array) -> Array:
    """Keeps XLA from copying the work behind the scalar `x` into every loop that uses it."""

    def divided() -> Array:
        """A CPU copies work even across a barrier, but never a division, which it takes as slow."""
        return lax.div(x, opaque(jnp.ones_like(x)))

    return by_platform(plain=lambda: x, cpu=divided, accelerator=divided)


@jax.jit
def salted(seed: Array, salt: Array) -> Array:
    """The seed for one array of one leaf: `seed ^ salt`.

    A sum would keep two leaves' seeds equally far apart on every step. If their random bits
    overlapped once, the same pairs of elements would then share their bits for good.

    The tuned versions keep the salt out of the kernels that use the seed. As a constant in them, it
    would make each leaf's kernels differ, and they could not be compiled once for all. A CPU copies
    a constant scalar into its kernels even across a barrier, but it leaves an array outside.
    """
    return by_platform(
        plain=lambda: seed ^ salt[0],
        cpu=lambda: seed ^ opaque(salt)[0],
        accelerator=lambda: seed ^ opaque(salt[0]),
    )
