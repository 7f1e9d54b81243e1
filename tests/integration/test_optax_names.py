"""Each name of Optax's that the package relies on, looked for in the installed release."""

import dataclasses
import inspect

import jax
import jax.numpy as jnp
import optax
import pytest
from optax import contrib

import optax_lamb as ol
from optax_lamb._state import optax_names as names

SGD, SCHEDULE = optax.sgd(0.1), optax.constant_schedule(0.1)


def per_element_statistics():
    from optax.experimental._aggregating import track_per_element_mean_and_variance_with_ema

    return track_per_element_mean_and_variance_with_ema()


# For each class of state, a transform that has it.
OWNERS = {
    "ApplyEvery": lambda: optax.apply_every(2),
    "COCOBState": contrib.cocob,
    "DoGState": contrib.dog,
    "EmaState": lambda: optax.ema(0.9),
    "InjectStatefulHyperparamsState": lambda: optax.inject_hyperparams(optax.sgd)(SCHEDULE),
    "LookaheadState": lambda: optax.lookahead(SGD, 2, 0.5),
    "MadgradState": lambda: contrib.madgrad(0.1),
    "MechanicState": lambda: contrib.mechanize(SGD),
    "MonitorState": lambda: optax.monitor({"mean": optax.measure_with_ema(optax.tree.sum, 0.9)}),
    "MultiStepsState": lambda: optax.MultiSteps(SGD, 2),
    "MuonState": lambda: contrib.muon(0.1),
    "PerElementMeanAndVarianceEMAState": per_element_statistics,
    "ProdigyState": contrib.prodigy,
    "ReduceLROnPlateauState": contrib.reduce_on_plateau,
    "SAMState": lambda: contrib.sam(SGD, SGD),
    "ScaleByAdamState": lambda: optax.adam(0.1),
    "ScaleByAdanState": lambda: optax.adan(0.1),
    "ScaleByBacktrackingLinesearchState": lambda: optax.scale_by_backtracking_linesearch(3),
    "ScaleByRStdDevState": lambda: optax.rmsprop(0.1, centered=True),
    "ScaleByRStdDevWithCountState": lambda: optax.scale_by_stddev(bias_correction=True),
    "ScaleBySM3State": lambda: optax.sm3(0.1),
    "ScaleByScheduleState": lambda: optax.sgd(SCHEDULE),
    "ScaleByZoomLinesearchState": lambda: optax.scale_by_zoom_linesearch(3),
    "ScheduleFreeState": lambda: contrib.schedule_free(SGD, 0.1),
    "SnapshotState": lambda: optax.snapshot("norm", optax.tree.norm),
    "TraceState": lambda: optax.trace(0.9),
    "WeightDecaySchedule": lambda: optax.add_decayed_weights(SCHEDULE),
    "WrappedScheduleState": lambda: optax.inject_hyperparams(optax.sgd)(SCHEDULE),
    "ZeroNansState": optax.zero_nans,
}
# For each field, the classes in which the package expects it.
FIELDS = {
    "b1": ["ScheduleFreeState"],
    "base_optimizer_state": ["MechanicState", "ScheduleFreeState"],
    "count": ["ScaleByAdamState", "ScaleByScheduleState"],
    "ema_decay": ["PerElementMeanAndVarianceEMAState"],
    "fast_state": ["LookaheadState"],
    "found_nan": ["ZeroNansState"],
    "hyperparams": ["InjectStatefulHyperparamsState"],
    "init_params": ["DoGState"],
    "init_particles": ["COCOBState"],
    "inner_opt_state": ["MultiStepsState"],
    "inner_state": ["InjectStatefulHyperparamsState"],
    "measurement": ["SnapshotState"],
    "mu": ["ScaleByAdamState", "MuonState"],
    "ns_coeffs": ["MuonState"],
    "nu": ["ScaleByAdamState"],
    "opt_state": ["SAMState"],
    "params0": ["ProdigyState"],
    "skip_state": ["MultiStepsState"],
    "t": ["ScaleByAdanState"],
    "trace": ["TraceState"],
    "x0": ["MechanicState", "MadgradState"],
    "z": ["ScheduleFreeState"],
}


def relied_on():
    """A class and a field, or None, for every name in `optax_names`."""
    default_moments = inspect.signature(ol.with_master_weights).parameters["moments"].default
    for constant in [set(default_moments), *(x for k, x in vars(names).items() if k.isupper())]:
        if isinstance(constant, tuple):
            yield constant
            continue
        for name in sorted(constant) if isinstance(constant, set) else [constant]:
            yield from [(name, None)] if name[0].isupper() else [(x, name) for x in FIELDS[name]]


def fields_by_class(node):
    """Those of all of Optax's records within a state."""
    if dataclasses.is_dataclass(node):
        children = {x.name: getattr(node, x.name) for x in dataclasses.fields(node)}
    elif isinstance(node, tuple | list | dict):
        children = node._asdict() if hasattr(node, "_fields") else node
    else:
        return {}
    found = {type(node).__name__: children} if type(node).__module__.startswith("optax.") else {}
    for child in children.values() if isinstance(children, dict) else children:
        found |= fields_by_class(child)
    return found


@pytest.mark.parametrize(("kind", "field"), list(relied_on()))
def test_the_installed_optax_has_the_name(kind, field):
    state = jax.eval_shape(OWNERS[kind]().init, {"w": jnp.ones((2, 2))})
    found = fields_by_class(state)
    assert kind in found
    assert field is None or field in found[kind]
