"""Skipping a step without a second copy of the state."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

EXTRA_ARG = "optax_lamb_skip"
NO_STEP = -0.0  # Adding it keeps every bit of a parameter; 0.0 would lose the sign of a zero.


def hold(skip: Array | None, old: Any, new: Any) -> Any:
    """`old` if the step is skipped, otherwise `new`."""
    return new if skip is None else jnp.where(skip, old, new)


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass
class Skip:
    """What `with_loss_scaling` tells this package's transforms, as an extra argument.

    Choosing between the old and the new state after the step keeps both in memory. A transform
    can instead `hold` each array as it writes it, in place, and report those arrays as `done`.
    The wrapper holds whatever is not reported, so a transform that ignores this is still right.
    """

    flag: Array | None
    _done: dict[tuple[int, int], Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, extra_args: dict[str, Any]) -> "Skip":
        return extra_args.get(EXTRA_ARG, cls(None))

    def done(self, old: Any, new: Any) -> None:
        """Reports that on a skipped step each leaf of `new` equals that of `old`."""
        for pair in zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True):
            self._done[id(pair[0]), id(pair[1])] = pair  # Kept alive, so the ids stay theirs.

    def hold_unless_done(self, old: Any, new: Any) -> Any:
        return new if (id(old), id(new)) in self._done or new is old else hold(self.flag, old, new)

    def tree_flatten(self) -> tuple[tuple[Any], None]:
        return (self.flag,), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[Any]) -> "Skip":
        return cls(*children)
