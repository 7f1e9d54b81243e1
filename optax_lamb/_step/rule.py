"""What an optimizer defines, and the stages that apply it to one leaf.

A `Rule` is the arithmetic alone, with no regard for storage. Each of the `Stages` decodes the leaf,
calls the rule, and encodes the result.
"""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_lamb._base.arrays import is_16bit, sharded_like
from optax_lamb._base.formulas import Scalar, cast_like
from optax_lamb._base.leaf_options import Layout
from optax_lamb._base.randomness import NoiseSource
from optax_lamb._base.xla_hints import salted
from optax_lamb._storage.buffers import WIDE, Arrays, BufferCodec
from optax_lamb._storage.masters import MasterCodec, decode_master, old_if_skipped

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


class Leaf(Record):
    """A parameter and its arrays in the state, as they are stored.

    It has no name, so that all leaves with the same types and options share one trace.
    """

    value: Array
    grad: Array
    residual: Array | None = None
    buffers: tuple[Array, ...] = ()  # Adam's moments, or SGD's trace.
    old_buffers: tuple[Array, ...] = ()  # Filled in once this step has replaced `buffers`.
    master_salt: np.ndarray | None = None  # Only arrays that are rounded at random have a salt.
    buffer_salts: tuple[np.ndarray, ...] = ()
    decays: bool = static(False)
    layout: Layout | None = static(None)  # None if no norm is taken.


class LeafResult(NamedTuple):
    update: Array
    residual: Array | None
    buffers: tuple[Array, ...]


class GroupResult(NamedTuple):
    """The results of a group: some leaves whose types and options are all the same."""

    leaves: list[LeafResult]
    measures: Array | None  # Of shape `(leaves, *layers)`, or None if no norms were taken.


class Stages(Record):
    """A rule with the codecs around each of its methods.

    A leaf with a layout is read twice. The first pass updates its buffers and sums some squares,
    which give its *measure*: a trust ratio or a norm. The second pass makes the result from that.
    A leaf without a layout has no sums and no measure.
    """

    rule: Rule
    master_codec: MasterCodec | None = static(None)  # None leaves the steps in full precision.
    master_seed: Array | None = None  # None unless that codec rounds at random.
    buffer_codec: BufferCodec = static(WIDE)
    buffer_noise: NoiseSource | None = None  # None unless that codec rounds at random.
    skip: Array | None = None  # True if loss scaling skips this step.

    def update_buffers(self, leaf: Leaf) -> Leaf:
        if not leaf.buffers:
            return leaf
        rule, x = self._decode(leaf)
        encoded = _encode_buffers(self._codec_for(leaf), rule.new_buffers(x), self._noise_for(leaf))
        pairs = zip(leaf.buffers, encoded, strict=True)
        buffers = tuple(
            old_if_skipped(self.skip, old, sharded_like(new, old)) for old, new in pairs
        )
        return leaf.replace(buffers=buffers, old_buffers=leaf.buffers)

    def norm_operands(self, leaf: Leaf) -> Sequence[Array]:
        rule, x = self._decode(leaf, for_norm=True)
        return rule.norm_operands(x)

    def finish(self, leaf: Leaf, measure: Array | None) -> LeafResult:
        rule, x = self._decode(leaf)
        if self._codec_for(leaf).is_biased:  # Compute the new buffers again, unrounded.
            x = x._replace(buffers=rule.new_buffers(x._replace(buffers=x.old_buffers)))
        if measure is not None and leaf.layout and leaf.layout.layer_axes:
            measure = jnp.expand_dims(measure, leaf.layout.summed_axes)
        step = rule.step(x, cast_like(x.weight, 1.0 if measure is None else measure))
        if self.master_codec is None:
            return LeafResult(step, None, leaf.buffers)
        if not is_16bit(leaf.value):
            return LeafResult(sharded_like(step, leaf.value), None, leaf.buffers)
        seed = None if self.master_seed is None else salted(self.master_seed, leaf.master_salt)
        update, residual = _encode_master(
            self.master_codec, leaf.value, leaf.residual, x.weight, step, seed, self.skip
        )
        return LeafResult(update, residual, leaf.buffers)

    def _codec_for(self, leaf: Leaf) -> BufferCodec:
        return self.buffer_codec.for_param(leaf.value)

    def _noise_for(self, leaf: Leaf) -> list[NoiseSource]:
        if self.buffer_noise is None:
            return []
        seed, step = self.buffer_noise
        return [NoiseSource(salted(seed, salt), step) for salt in leaf.buffer_salts]

    def _decode(self, leaf: Leaf, for_norm: bool = False) -> tuple[Rule, Values]:
        """The rule as it applies to this leaf, and the leaf's values."""
        weight = decode_master(
            self.master_codec or MasterCodec(), leaf.value, leaf.residual, self.skip
        )
        codec = self._codec_for(leaf)
        grad = codec.limit_gradient(jnp.asarray(leaf.grad, weight.dtype))
        buffers, old_buffers = (
            _decode_buffers(codec, stored, weight.dtype, for_norm) if stored else ()
            for stored in (leaf.buffers, leaf.old_buffers)
        )
        rule = self.rule if leaf.decays else self.rule.replace(weight_decay=None)
        return cast_like(weight, rule), Values(weight, grad, buffers, old_buffers)


# The codecs are most of what there is to trace, and every pass of every schedule calls them.
# These wrappers trace them once for each type of leaf. Being inlined, they leave no mark on XLA.


@functools.partial(jax.jit, static_argnums=(0, 2, 3), inline=True)
def _decode_buffers(codec: BufferCodec, stored: Arrays, dtype: np.dtype, for_norm: bool) -> Arrays:
    return tuple(x.astype(dtype) for x in codec.decode(stored, for_norm))


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _encode_buffers(
    codec: BufferCodec, values: Arrays, noise_source: Sequence[NoiseSource]
) -> Arrays:
    return codec.encode(values, noise_source)


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _encode_master(codec: MasterCodec, *arrays: Array) -> tuple[Array, Array | None]:
    return codec.encode(*arrays)
