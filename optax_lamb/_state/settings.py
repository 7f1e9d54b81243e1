"""Where a converted state and the options of its new optimizer disagree."""

import warnings

import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_lamb._math.array_types import is_traced, on_device, placed_like
from optax_lamb._state.entries import Entry
from optax_lamb._state.options import Options, ScaleBounds, SgdOptions
from optax_lamb._state.roles import is_schedule

_CALLER = 4  # The `stacklevel` of the code that called `convert_state`.


def warn_if_overruled(setting: Entry, kept: Array, wanted: Array, entries: list[Entry]) -> None:
    """A setting in the old state goes on, and hides the value that the new optimizer was given."""
    # `optax.inject_hyperparams` works out a scheduled setting anew on each step.
    schedule = (*setting.part, "hyperparams_states", *setting.path)
    is_scheduled = any(other.place[: len(schedule)] == schedule for other in entries)
    if is_scheduled or is_traced(kept) or np.array_equal(kept, wanted):
        return
    name = setting.path[-1] if setting.path else setting.field
    warnings.warn(
        f"The state keeps `{name}` at {np.asarray(kept)!s}, though `tx` was given "
        f"{np.asarray(wanted)!s}. To change it, use `optax.tree.set(state, {name}=...)`.",
        stacklevel=_CALLER,
    )


def warn_if_schedule_restarts(count: Entry, options: Options | None) -> None:
    """For a count that the old state cannot fill."""
    is_scheduled_sgd = isinstance(options, SgdOptions) and options.is_scheduled
    if is_scheduled_sgd or is_schedule(count.kind):
        warnings.warn(
            f"The old state does not count its steps, so {count} starts its schedule at 0. "
            "To go on from step n, give `tx` the schedule `lambda t: schedule(t + n)`.",
            stacklevel=_CALLER,
        )


def loss_scale_within(bounds: ScaleBounds, scale: Array) -> Array:
    """The nearest scale that the new optimizer allows, with a warning if that is another."""
    if any(map(is_traced, bounds)):  # They are injected, so the old state's bounds go on too.
        return scale
    bounded = placed_like(jnp.clip(on_device(scale), *bounds).astype(scale.dtype), scale)
    if not is_traced(bounded) and float(bounded) != float(scale):
        warnings.warn(
            f"The loss scale moves from {float(scale):g} to {float(bounded):g}, the nearest that "
            "`tx` allows.",
            stacklevel=_CALLER,
        )
    return bounded
