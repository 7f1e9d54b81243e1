"""The plain order of work: one leaf after another, with no trick for XLA.

It runs on every platform that has no tuned order, and the tests compare the tuned ones with it.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_lamb._backend.task import GroupResult, LeafResult, Task
from optax_lamb._math.formulas import square
from optax_lamb._tree import Leaf


def run_group(task: Task, group: list[Leaf]) -> GroupResult:
    results, measures = zip(*(_run_plainly(task, leaf) for leaf in group), strict=True)
    return GroupResult(list(results), jnp.stack(measures) if group[0].layout else None)


@jax.jit
def _run_plainly(task: Task, leaf: Leaf) -> tuple[LeafResult, Array | None]:
    leaf, measure = task.update_buffers(leaf), None
    if layout := leaf.layout:
        sums = [square(x).sum(layout.summed_axes) for x in task.norm_operands(leaf)]
        measure = task.measure(*(lax.psum(sums, layout.axis_names) if layout.axis_names else sums))
    return task.finish(leaf, measure), measure
