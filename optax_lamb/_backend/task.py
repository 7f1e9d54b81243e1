"""What an order of work is asked to do, and what it gives back."""

from collections.abc import Sequence
from typing import NamedTuple

from jax import Array

from optax_lamb._tree import Leaf, Record


class LeafResult(NamedTuple):
    """What a task makes of one `Leaf`."""

    update: Array  # A task that only takes norms puts the leaf's measure here.
    residual: Array | None = None
    buffers: tuple[Array, ...] = ()


class GroupResult(NamedTuple):
    """The results of a group: some leaves whose types and options are all the same."""

    leaves: list[LeafResult]
    measures: Array | None  # Of shape `(leaves, *layers)`, or None if no norms were taken.


class TreeResult(NamedTuple):
    """The results of all leaves, by their names."""

    leaves: dict[str, LeafResult]
    # By the names of each group. They stay stacked, because taking them apart only to join them
    # again for the state would cost a kernel per leaf.
    measures: dict[tuple[str, ...], Array]


class Task(Record):
    """What to do with each leaf: an optimizer's step, or just a norm.

    A leaf with a layout is read twice. The first pass updates its buffers and sums some squares,
    which give its *measure*: a trust ratio or a norm. The second pass makes the result from that.
    A leaf without a layout has no sums and no measure.
    """

    def update_buffers(self, leaf: Leaf) -> Leaf:
        return leaf

    def norm_operands(self, leaf: Leaf) -> Sequence[Array]:
        """One or two arrays, shaped like the leaf, whose squares are to be summed."""
        raise NotImplementedError

    def measure(self, *sums: Array) -> Array:
        """The measure, from one sum for each operand. It works on many leaves or layers at once."""
        raise NotImplementedError

    def finish(self, leaf: Leaf, measure: Array | None) -> LeafResult:
        raise NotImplementedError

    # The rest changes no result. It tells the tuned orders what the stages above will cost.

    def decodes_buffers_slowly(self) -> bool:
        """Whether that takes so many operations that XLA becomes reluctant to fuse them."""
        return False

    def keeps_master_in_residual(self, leaf: Leaf) -> bool:
        """Whether a CPU can keep the leaf's master in the residual's memory during the step."""
        return False
