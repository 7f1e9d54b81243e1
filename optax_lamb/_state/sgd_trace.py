"""Carrying the trace of `optax.sgd` over to `momentum_sgd`, whose trace may include the rate."""

import optax
from jax import Array

from optax_lamb._base.formulas import Scalar
from optax_lamb._format import MomentumSgdState
from optax_lamb._state.entries import Entry
from optax_lamb._state.options import Options, SgdOptions
from optax_lamb._tree.paths import Path, Tree, with_paths


def adopt_optax_traces(
    old: list[Entry], new: list[Entry], old_state: Tree
) -> tuple[list[Entry], set[Path]]:
    """Gives our class to each trace of `optax.sgd` whose leaf goes to a `momentum_sgd`.

    Returns the old entries, and the places of those that have changed their class.
    """
    sgd_parts = {(*path, "0") for path, x in with_paths(old_state, _is_sgd) if _is_sgd(x)}
    wanted = {entry.name for entry in new}

    def is_adopted(entry: Entry) -> bool:
        as_ours = entry._replace(kind=MomentumSgdState)
        return entry.part in sgd_parts and as_ours.name in wanted and entry.name not in wanted

    adopted = {entry.place for entry in old if is_adopted(entry)}
    return [x._replace(kind=MomentumSgdState) if x.place in adopted else x for x in old], adopted


def factor_for_trace(
    trace: Entry, options: Options | None, count: Array, has_injected_options: bool
) -> Scalar | None:
    """What to multiply the trace of `optax.sgd` by, which leaves the rate out, to fill `trace`.

    With the rate of the next step in it, both optimizers agree on that step.
    """
    if not isinstance(options, SgdOptions):
        raise ValueError(
            f"Cannot tell the learning rate for {trace}, because a wrapper has replaced the arrays "
            "that `momentum_sgd` made. Convert to `tx` without that wrapper first."
        )
    if not options.lr_in_momentum:
        return None
    if has_injected_options:
        raise ValueError(
            "An injected rate cannot be put into the trace of `optax.sgd`. Give `momentum_sgd` "
            "`lr_in_momentum=False`, which is Optax's rule."
        )
    return options.rate_at(count)


def _is_sgd(state: Tree) -> bool:
    """In `optax.sgd`, the rate follows the trace. In `optax.lars` it comes first."""
    rates = optax.EmptyState, optax.ScaleByScheduleState
    is_pair = type(state) is tuple and len(state) == 2
    return is_pair and isinstance(state[0], optax.TraceState) and isinstance(state[1], rates)
