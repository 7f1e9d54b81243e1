"""Operations that mean nothing in arithmetic, but steer what XLA computes in one loop."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_lamb._math.rounding import HALF_DTYPES, pass_gradient, round_nearest, widen
from optax_lamb._tree.checks import is_traced
from optax_lamb._tree.leaf import on_device

# The same arrays, but XLA can neither fold them nor tell that they equal others.
opaque = lax.optimization_barrier


def can_hold_master(residual: Array | None) -> bool:
    """Whether the CPU keeps the master in this residual's buffer during a step.

    That needs no scratch, and keeps the first pass short enough to vectorise. So that nothing reads
    the old residual later, a skipped step carries it along in the master's place.
    """
    return residual is not None and residual.dtype == jnp.float32


def zeros_like(leaf: Any, dtype: Any) -> Array:
    """Zeros that are sharded like `leaf`, also under `jit` with automatic mesh axes."""
    if not is_traced(leaf := on_device(leaf)):
        return jnp.zeros_like(leaf, dtype)
    # Sharding spreads only along data flow. XLA folds this select later.
    return jnp.where(False, leaf.astype(dtype), jnp.zeros_like(leaf, dtype))


def widen_exactly(x: Array) -> Array:
    """The value that a 16-bit array has in memory, even where XLA still holds more bits of it."""
    if x.dtype not in HALF_DTYPES:
        return widen(x)
    return lax.platform_dependent(
        # A barrier is free here. It also makes the loop that writes a residual read the new
        # parameter; were it to read the old one, XLA would copy every parameter first.
        cpu=lambda: widen(opaque(x)),
        # Here a barrier would split one kernel in two, and arithmetic is free.
        default=lambda: round_nearest(widen(x), x.dtype),
    )


def cast_exact(x: Array, dtype: Any, read_back: bool) -> Array:
    """Casts float32 values that `dtype` holds exactly, by a shift where that is better.

    A CPU would spend time on rounding them again. A GPU would have whatever reads a buffer back use
    `x` instead, and store all 32 bits for it. In the other two cases a shift upsets the fusion.
    """
    cast = x.astype(dtype)
    if dtype != jnp.bfloat16:
        return cast
    shifted = pass_gradient((x.view(jnp.uint32) >> 16).astype(jnp.uint16).view(dtype), cast)
    on_cpu, elsewhere = (cast, shifted) if read_back else (shifted, cast)
    return lax.platform_dependent(cpu=lambda: on_cpu, default=lambda: elsewhere)


def compute_once(x: Array) -> Array:
    """Keeps the CPU from copying the work behind a scalar into every loop that uses it.

    It does that across barriers too, but not across a division.
    """
    return lax.div(x, opaque(jnp.ones_like(x)))


@jax.jit
def salted(seed: Array, salt: Array) -> Array:
    """`seed ^ salt`. With the salt as a constant in it, each leaf's kernel would compile anew.

    A sum would keep two leaves' seeds equally far apart at every step. If their stretches of random
    bits overlapped once, the same pairs of elements would then share their bits for good.
    """
    seed = seed ^ opaque(salt)
    return lax.platform_dependent(cpu=lambda: compute_once(seed), default=lambda: seed)
