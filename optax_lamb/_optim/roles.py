"""What each array of an optimizer's state is for, and so what a conversion may do with it.

An array that is not known here is `LEARNED`, so it is never dropped or reset without a word.
"""

import enum

import optax

from optax_lamb._optim.loss_scaling import LossScaleState
from optax_lamb._optim.master import MasterWeightsState
from optax_lamb._optim.states import Slot, is_optax
from optax_lamb._optim.trust import TrustRatioState


class Role(enum.Enum):
    COUNT = enum.auto()  # The number of steps that the run has taken.
    RESIDUAL = enum.auto()  # With its parameter, it makes the master.
    COPY = enum.auto()  # It starts as the weights, and moves with them when they are replaced.
    SETTING = enum.auto()  # An option that is kept in the state.
    LOG = enum.auto()  # No step depends on it.
    LEARNED = enum.auto()  # A moment, or anything else that later steps depend on.


INJECTED = (optax.InjectHyperparamsState, optax.InjectStatefulHyperparamsState)

# Optax's classes go by name, since some are private, and older releases lack others.
_OPTAX_FIELDS = {
    **dict.fromkeys(["count", "t"], Role.COUNT),
    **dict.fromkeys(["z", "x0", "params0", "init_params", "init_particles"], Role.COPY),
    **dict.fromkeys(["skip_state", "found_nan", "measurement"], Role.LOG),
    **dict.fromkeys(["hyperparams", "b1", "ns_coeffs", "ema_decay"], Role.SETTING),
}
# These wrappers can join a run at any step. A `count` of theirs is their own age or phase.
_OPTAX_LATECOMERS = {
    "ApplyEvery",
    "EmaState",
    "MechanicState",
    "MonitorState",
    "MultiStepsState",
    "ReduceLROnPlateauState",
    "SAMState",
    "ScaleByBacktrackingLinesearchState",
    "ScaleByZoomLinesearchState",
    "ScheduleFreeState",
}
_OPTAX_SCHEDULES = {"ScaleByScheduleState", "WeightDecaySchedule", "WrappedScheduleState"}


def role_of(slot: Slot) -> Role:
    if slot.kind is MasterWeightsState:
        return Role.RESIDUAL if slot.field == "residual" else Role.COUNT
    if slot.kind is TrustRatioState:
        return Role.LOG
    role = Role.COUNT if slot.field == "count" else Role.LEARNED
    if is_optax(slot.kind):
        role = _OPTAX_FIELDS.get(slot.field, role)
    return Role.LEARNED if role is Role.COUNT and can_join_late(slot.kind) else role


def can_join_late(kind: type | None) -> bool:
    """Whether a part of this kind is right to start from `init` in the middle of a run."""
    return kind is LossScaleState or _optax_name(kind) in _OPTAX_LATECOMERS


def is_schedule(kind: type | None) -> bool:
    return _optax_name(kind) in _OPTAX_SCHEDULES


def _optax_name(kind: type | None) -> str | None:
    return kind.__name__ if kind and is_optax(kind) else None
