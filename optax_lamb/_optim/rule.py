"""What an optimizer defines, and how one leaf goes through it: decode, apply, encode."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from optax_lamb._backend.fusion import salted
from optax_lamb._backend.shared import Work
from optax_lamb._math.formulas import Scalar, TrustLimits, cast_like, root
from optax_lamb._store import BufferCodec, MasterCodec, old_if_skipped
from optax_lamb._tree import Leaf, Record, Stepped, is_half, static
from optax_lamb._tree.leaf import sharded_like


class Values(NamedTuple):
    """A leaf as a rule sees it, in at least float32."""

    weight: Array
    grad: Array
    buffers: tuple[Array, ...] = ()
    previous: tuple[Array, ...] = ()  # The buffers before they advanced.


class Rule(Record):
    """An optimizer's arithmetic. Its fields are this step's scalars, in the dtype of the values."""

    decay: Scalar | None = dataclasses.field(default=None, kw_only=True)  # None where masked.

    def advance(self, x: Values) -> tuple[Array, ...]:
        """The new buffers, which the other two methods find in `x.buffers`."""
        return x.buffers

    def terms(self, x: Values) -> tuple[Array, Array]:
        """The two arrays whose norms make the trust ratio."""
        return x.weight, x.grad

    def step(self, x: Values, ratio: Scalar) -> Array:
        """What to add to the weight."""
        return x.grad * cast_like(x.grad, ratio)


class Step(Work):
    """The `Work` of an optimizer. Without a master codec, its updates stay wide."""

    rule: Rule
    skip: Array | None
    seeds: dict[str, Array]  # By the field that they round.
    fields: tuple[str, ...] = static(())  # The names of the buffers.
    limits: TrustLimits = TrustLimits()
    buffer_codec: BufferCodec = static(BufferCodec())
    master_codec: MasterCodec | None = static(None)

    def advance(self, leaf: Leaf) -> Leaf:
        rule, x = self._decode(leaf)
        seeds = [salted(self.seeds[k], leaf.salts[k]) for k in self.fields if k in self.seeds]
        pairs = zip(leaf.buffers, self.buffer_codec.encode(rule.advance(x), seeds), strict=True)
        kept = tuple(old_if_skipped(self.skip, old, sharded_like(new, old)) for old, new in pairs)
        return leaf.replace(buffers=kept, previous=leaf.buffers)

    def terms(self, leaf: Leaf) -> tuple[Array, Array]:
        rule, x = self._decode(leaf, for_norm=True)
        return rule.terms(x)

    def measure(self, *sums: Array) -> Array:
        return self.limits.ratio(*map(root, sums))

    def finish(self, leaf: Leaf, measure: Array | None) -> Stepped:
        (rule, x), codec = self._decode(leaf), self.master_codec
        if self.buffer_codec.is_biased:
            x = x._replace(buffers=rule.advance(x._replace(buffers=x.previous)))
        if measure is not None and leaf.layout and leaf.layout.layer_axes:
            measure = jnp.expand_dims(measure, leaf.layout.summed_axes)
        step = rule.step(x, 1.0 if measure is None else measure)
        if codec is None or not is_half(leaf.value):
            return Stepped(sharded_like(step, leaf.value) if codec else step, None, leaf.buffers)
        seed = salted(self.seeds["param"], leaf.salts["param"]) if codec.is_random else None
        return Stepped(*codec.encode(leaf, x.weight, step, seed, self.skip), leaf.buffers)

    def _decode(self, leaf: Leaf, for_norm: bool = False) -> tuple[Rule, Values]:
        weight = (self.master_codec or MasterCodec()).decode(leaf, self.skip)
        stored = leaf.buffers, leaf.previous
        buffers = (self.buffer_codec.decode(x, weight.dtype, for_norm) for x in stored)
        rule = cast_like(weight, self.rule if leaf.decays else self.rule.replace(decay=None))
        grad = self.buffer_codec.limit(jnp.asarray(leaf.grad, weight.dtype))
        return rule, Values(weight, grad, *buffers)
