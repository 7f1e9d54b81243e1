"""One parameter with all that a step needs of it."""

import dataclasses
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple, Self, TypeVar, dataclass_transform

import jax
import numpy as np
from jax import Array

_Value = TypeVar("_Value")


@dataclass_transform(field_specifiers=(dataclasses.field,))
class Record:
    """The base of immutable dataclasses that are pytrees, and so can be passed to `jax.jit`."""

    def __init_subclass__(cls) -> None:
        # With `register_dataclass`, two classes that have the same fields get equal structures. Now
        # and then, `jax.jit` would then run one rule's cached trace for the other.
        fields = dataclasses.fields(dataclasses.dataclass(cls, frozen=True))  # type: ignore[call-overload,arg-type]
        statics = [x.name for x in fields if x.metadata.get("static")]
        children = [x.name for x in fields if x.name not in statics]

        def flatten(record: Record) -> tuple[list[Any], tuple[Any, ...]]:
            values = vars(record)
            return [values[x] for x in children], tuple(values[x] for x in statics)

        def unflatten(static_values: tuple[Any, ...], values: Iterable[Any]) -> Record:
            return cls(**dict(zip([*statics, *children], [*static_values, *values], strict=True)))

        jax.tree_util.register_pytree_node(cls, flatten, unflatten)

    def replace(self, **changes: Any) -> Self:
        return type(self)(**vars(self) | changes)


def static(default: _Value) -> _Value:
    """A field of a `Record` that is no array. `jax.jit` traces again for each of its values."""
    return dataclasses.field(default=default, metadata={"static": True})


class Layout(NamedTuple):
    """Says which elements of a leaf share a norm."""

    shape: tuple[int, ...]
    layer_axes: tuple[int, ...]  # Each index along these axes has a norm of its own.
    axis_names: tuple[Hashable, ...]  # The axes of `shard_map` or `pmap` that split the leaf.

    @property
    def summed_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.shape)) if axis not in self.layer_axes)


class Leaf(Record):
    """A parameter and its part of the state, as they are stored.

    It has no name, so that all leaves with the same types and options share one trace.
    """

    value: Array
    grad: Array | None = None
    residual: Array | None = None
    buffers: tuple[Array, ...] = ()  # Adam's moments, or SGD's trace.
    old_buffers: tuple[Array, ...] = ()  # Filled in once this step has replaced `buffers`.
    master_salt: np.ndarray | None = None  # Only arrays that are rounded at random have a salt.
    buffer_salts: tuple[np.ndarray, ...] = ()
    decays: bool = static(False)
    layout: Layout | None = static(None)  # None if no norm is taken.
