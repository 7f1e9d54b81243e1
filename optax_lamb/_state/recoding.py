"""Turning an array of one state into the form in which another state keeps it."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_lamb._base.arrays import narrow, widen
from optax_lamb._base.formulas import Scalar
from optax_lamb._math.array_types import is_traced, is_trainable, on_device, placed_like
from optax_lamb._state.entries import Entry
from optax_lamb._storage.buffers import BufferCodec
from optax_lamb._storage.registry import MOMENTS


class _Reader(NamedTuple):
    """How to get the values of an entry out of its array."""

    codec: BufferCodec | None
    position: int  # Among the buffers that the codec decodes from that array.


def recode(sources: Sequence[Entry], target: Entry, factor: Scalar | None = None) -> Array:
    """The array for `target`: the source's values times `factor`, placed as the source is.

    There is one source, or `mu` and `nu` for a target that holds both. The result is a new array
    even if nothing changes, so that either state may be donated.
    """
    readers = tuple(
        _Reader(_buffer_codec(x), MOMENTS.index(x.field) if x.holds_both_moments else 0)
        for x in sources
    )
    arrays, dtype = [on_device(x.value) for x in sources], target.value.dtype
    result, overflows = _recode(arrays, factor, readers, _buffer_codec(target), dtype)
    if not is_traced(overflows) and overflows:
        raise ValueError(f"The state's {target} is too large for {dtype}. Keep it wider.")
    return placed_like(result, sources[0].value)


def _buffer_codec(entry: Entry) -> BufferCodec | None:
    return entry.codec if isinstance(entry.codec, BufferCodec) else None


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _recode(
    arrays: list[Array],
    factor: Scalar | None,
    readers: tuple[_Reader, ...],
    codec: BufferCodec | None,
    dtype: np.dtype,
) -> tuple[Array, Array | None]:
    """The new array, and whether a finite value became infinite, if `dtype` has a short range."""
    if readers[0].codec is None and not is_trainable(arrays[0]):
        return arrays[0], None
    values = tuple(map(_read, readers, arrays))
    if factor is not None:
        values = tuple(x * factor for x in values)
    (result,) = codec.store(values) if codec else (narrow(values[0], dtype),)
    if jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).maxexp < 128:
        return result, (~jnp.isfinite(result) & jnp.isfinite(values[0])).any()
    return result, None


def _read(reader: _Reader, array: Array) -> Array:
    if reader.codec is None:
        return widen(array)
    return reader.codec.decode((array,))[reader.position].astype(jnp.float32)
