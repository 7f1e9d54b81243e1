"""The names of Optax's state classes and fields that this package relies on.

They go by name, since some are private, and older releases lack others. If Optax renames one, no
import fails, so `test_optax_names.py` looks for each of them in the installed release.
"""

# The fields in which a wrapper keeps another optimizer's state.
INNER_FIELDS = {"inner_state", "inner_opt_state", "base_optimizer_state", "fast_state", "opt_state"}
COUNT_FIELDS = {"count", "t"}
COPY_FIELDS = {"z", "x0", "params0", "init_params", "init_particles"}  # Copies of the weights.
LOG_FIELDS = {"skip_state", "found_nan", "measurement"}
SETTING_FIELDS = {"hyperparams", "b1", "ns_coeffs", "ema_decay"}

# These wrappers can join a run at any step. A `count` of theirs is their own age or phase.
LATECOMERS = {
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
SCHEDULES = {"ScaleByScheduleState", "WeightDecaySchedule", "WrappedScheduleState"}
CENTRED_RMS = {"ScaleByRStdDevState", "ScaleByRStdDevWithCountState"}
MUON = "MuonState"
SAM = "SAMState"

# Each of these is a class and one of its fields.
ACCUMULATED_STEPS = "MultiStepsState", "gradient_step"
INJECTED_SCHEDULES = "InjectStatefulHyperparamsState", "hyperparams_states"
SAM_WAY_BACK = SAM, "cache"
SM3_SUMS = "ScaleBySM3State", "mu"
