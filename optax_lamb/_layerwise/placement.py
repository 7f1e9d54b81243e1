"""Makes sure that each array of an offloaded run is in the memory that its type names.

Under `jit`, only the type says where an array is. JAX takes that from a `NamedSharding`, but not
from the sharding of a single device. So Orbax can return a host array that passes for a device's.
"""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax import Array

from optax_lamb._base.arrays import is_key, is_on_host, is_traced
from optax_lamb._base.trees import Tree, name_of, with_paths
from optax_lamb._state.entries import Entry


def as_target(x: Any, sharding: Any = None) -> jax.ShapeDtypeStruct:
    """The shape of `x`, with a sharding from which its type can tell the kind of memory."""
    sharding = sharding or getattr(x, "sharding", None)
    if _is_pinned(sharding) and not hasattr(sharding, "mesh"):
        mesh = jax.sharding.Mesh(list(sharding.device_set), "device")
        sharding = jax.NamedSharding(mesh, jax.P(), memory_kind="pinned_host")
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)


def belongs_on_host(x: Array) -> bool:
    """Whether offloading takes this array of the state. Scalars and keys stay on the device."""
    return np.ndim(x) > 0 and not is_key(x)


def require_on_host(state: Iterable[Entry]) -> None:
    for entry in state:
        if belongs_on_host(entry.value) and not is_on_host(entry.value):
            raise ValueError(
                f"With `offload=True`, the state's {entry} belongs in host memory. Restore the "
                "run into `target = trainer.restore_target(params, batch)`, or move it there with "
                "`jax.device_put((params, state), jax.tree.map(lambda x: x.sharding, target))`."
            )


def require_true_types(*trees: Tree) -> None:
    """This can tell only outside `jit`, where it sees the shardings of arrays or shapes."""
    for path, x in (pair for tree in trees for pair in with_paths(tree)):
        if is_traced(x) or not _is_pinned(getattr(x, "sharding", None)):
            continue
        if is_key(x):
            raise ValueError(
                f"Leaf '{name_of(path)}' is a PRNG key in host memory, where a jitted step cannot "
                "keep it. Leave the keys on the device, and move only the other leaves."
            )
        if isinstance(x, Array) and not is_on_host(x):
            raise ValueError(
                f"Leaf '{name_of(path)}' is in host memory, but `jax.jit` would take it for a "
                "device's. Mend it with `jax.device_put(x, jax.memory.Space.Host)`."
            )


def _is_pinned(sharding: Any) -> bool:
    return getattr(sharding, "memory_kind", None) == "pinned_host"
