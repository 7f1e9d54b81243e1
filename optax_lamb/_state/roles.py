"""What each array of an optimizer's state is for, and so what a conversion may do with it.

An array that is not known here is `LEARNED`, so it is never dropped or reset without a word.
"""

import enum

import optax

from optax_lamb._format import LayerwiseState, LossScaleState, MasterWeightsState, TrustRatioState


class Role(enum.Enum):
    COUNT = enum.auto()  # The number of steps that the run has taken.
    SEED = enum.auto()  # A count that only seeds noise, and so need not agree with the others.
    RESIDUAL = enum.auto()  # With its parameter, it makes the master.
    COPY = enum.auto()  # It starts as the weights, and moves with them when they are replaced.
    SETTING = enum.auto()  # An option that is kept in the state.
    LOG = enum.auto()  # No step depends on it.
    LEARNED = enum.auto()  # A moment, or anything else that later steps depend on.


INJECTED = (optax.InjectHyperparamsState, optax.InjectStatefulHyperparamsState)
# The fields in which a wrapper keeps another optimizer's state.
INNER_FIELDS = {"inner_state", "inner_opt_state", "base_optimizer_state", "fast_state", "opt_state"}
INNER_FIELDS |= set(LayerwiseState._fields)

# Optax's classes and fields go by name, since some are private, and older releases lack others.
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


def role_of(kind: type | None, field: str) -> Role:
    """The role of the arrays in this field of a part of this class."""
    if kind is MasterWeightsState:
        return Role.RESIDUAL if field == "residual" else Role.SEED
    if kind is TrustRatioState:
        return Role.LOG
    role = Role.COUNT if field == "count" else Role.LEARNED
    if is_optax(kind):
        role = _OPTAX_FIELDS.get(field, role)
    return Role.LEARNED if role is Role.COUNT and can_join_late(kind) else role


def can_join_late(kind: type | None) -> bool:
    """Whether a part of this class is right to start from `init` in the middle of a run."""
    return kind is LossScaleState or optax_name(kind) in _OPTAX_LATECOMERS


def is_schedule(kind: type | None) -> bool:
    return optax_name(kind) in _OPTAX_SCHEDULES


def is_optax(kind: type | None) -> bool:
    return kind is not None and kind.__module__.startswith("optax.")


def optax_name(kind: type | None) -> str | None:
    return kind.__name__ if kind and is_optax(kind) else None
