"""The forward pass, which a step of `layerwise` and `streamed` share."""

import collections
import functools
import itertools

from optax_lamb._layerwise.batches import Values
from optax_lamb._layerwise.operations import Value
from optax_lamb._layerwise.passes import Passes
from optax_lamb._layerwise.scans import ScanPasses
from optax_lamb._layerwise.stages import Plan, Stage
from optax_lamb._layerwise.traffic import Traffic


def up_to_last_stage(
    plan: Plan, passes: Passes, traffic: Traffic, values: Values, offload: bool
) -> Values:
    """Adds the values that cross a cut. With `offload`, the saved inputs go to the host."""

    def through(stage: Stage, inputs: Values) -> Values:
        if stage.scan:
            return ScanPasses(passes, stage, stage.scan, values | inputs).forward(offload)
        return passes.forward(stage.forward, inputs)

    values, offloaded = dict(values), _read_once_more(plan) if offload else set()
    for stage, following in itertools.pairwise(plan.stages):
        needed = stage.whole_inputs(stage.forward, values)
        needed |= {x.first: values[x.first] for x in stage.scan.carries} if stage.scan else {}
        inputs, _ = traffic.load(needed)
        traffic.send({x: inputs[x] for x in stage.backward.data if x in offloaded})
        coming = following.whole_inputs(following.forward, values)
        values |= traffic.during(functools.partial(through, stage), (inputs,), coming)
    return values | traffic.sent


def _read_once_more(plan: Plan) -> set[Value]:
    """The saved inputs that only one stage reads again, if that is neither a scan nor the last.

    What several stages read, such as an encoder's output, stays on the device.
    """
    *stages, last = plan.stages
    readers = collections.Counter(x for stage in stages for x in stage.backward.data)
    staying = {*last.forward.data, *range(len(plan.program.paths))}  # The batch is there anyway.
    for stage in stages:
        if scan := stage.scan:
            staying |= {*stage.backward.data, *(x.first for x in scan.carries)}
            staying |= {x.whole for x in scan.inputs}
    return {x for x, count in readers.items() if count == 1} - staying
