"""What an optimizer defines: its arithmetic, on one leaf, with no regard for storage."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self, TypeVar, dataclass_transform

import jax
from jax import Array

from optax_lamb._base.formulas import Scalar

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


class Values(NamedTuple):
    """A leaf as a rule sees it: decoded, in at least float32."""

    weight: Array  # The master, if the leaf has one.
    grad: Array
    buffers: tuple[Array, ...] = ()
    old_buffers: tuple[Array, ...] = ()  # Filled in once this step has replaced `buffers`.


class Rule(Record):
    """The formula of an optimizer. Its fields are the hyperparameters of one step.

    The methods are called in this order, the middle two only for a leaf whose norms are taken. A
    method that gets a leaf's values finds the fields cast to the dtype of those values.
    """

    # None if there is no decay, or if the mask excludes this leaf.
    weight_decay: Scalar | None = dataclasses.field(default=None, kw_only=True)

    def new_buffers(self, x: Values) -> tuple[Array, ...]:
        """The buffers after this step. The later methods find them in `x.buffers`, as stored."""
        return x.buffers

    def norm_operands(self, x: Values) -> Sequence[Array]:
        """One or two arrays, shaped like the leaf, whose squares are summed for `measure`."""
        raise NotImplementedError

    def measure(self, sums_of_squares: Sequence[Array]) -> Array:
        """The trust ratio, or whatever else the sums are for. It gets those of many leaves."""
        raise NotImplementedError

    def step(self, x: Values, ratio: Scalar) -> Array:
        """What to add to the weight. `ratio` is the leaf's measure, or 1 if it has none."""
        raise NotImplementedError
