"""What an optimizer defines: its arithmetic, on one leaf, with no regard for storage."""

import dataclasses
from typing import NamedTuple

from jax import Array

from optax_lamb._math.formulas import Scalar
from optax_lamb._tree import Record


class Values(NamedTuple):
    """A leaf as a rule sees it: decoded, in at least float32."""

    weight: Array  # The master, if the leaf has one.
    grad: Array
    buffers: tuple[Array, ...] = ()
    old_buffers: tuple[Array, ...] = ()  # Filled in once this step has replaced `buffers`.


class Rule(Record):
    """The formula of an optimizer. Its fields are the hyperparameters of one step.

    The engine calls the methods in this order, the middle two only for a leaf with a trust ratio.
    Where they meet a leaf's values, the fields have been cast to the dtype of those.
    """

    # None if there is no decay, or if the mask excludes this leaf.
    weight_decay: Scalar | None = dataclasses.field(default=None, kw_only=True)

    def new_buffers(self, x: Values) -> tuple[Array, ...]:
        """The buffers after this step. The later methods find them in `x.buffers`, as stored."""
        return x.buffers

    def norm_operands(self, x: Values) -> tuple[Array, Array]:
        """The two arrays whose norms are given to `ratio`."""
        raise NotImplementedError

    def ratio(self, weight_norm: Array, direction_norm: Array) -> Array:
        raise NotImplementedError

    def step(self, x: Values, ratio: Scalar) -> Array:
        """What to add to the weight. The ratio is 1 for a leaf that has none."""
        raise NotImplementedError
