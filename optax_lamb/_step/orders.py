"""The plain order of work, and the choice of a tuned one.

The plain order takes one leaf after another, with no trick for XLA. It runs on every platform that
has no tuned order, and the tests compare the tuned ones with it.
"""

import collections
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_lamb._base.formulas import square
from optax_lamb._base.xla_hints import by_platform
from optax_lamb._step import accelerator
from optax_lamb._step.schedules import can_run, run_groups
from optax_lamb._step.stages import GroupResult, Leaf, LeafResult, Stages


class TreeResult(NamedTuple):
    """The results of all leaves, by their names."""

    leaves: dict[str, LeafResult]
    # By the names of each group. They stay stacked, because taking them apart only to join them
    # again for the state would cost a kernel per leaf.
    measures: dict[tuple[str, ...], Array]


def run(stages: Stages, leaves: dict[str, Leaf]) -> TreeResult:
    """Takes each leaf through the stages."""
    names_by_type = collections.defaultdict(list)
    for name, leaf in leaves.items():
        types = jax.tree.structure(leaf), *map(jax.typeof, jax.tree.leaves(leaf))
        names_by_type[types].append(name)
    groups = [[leaves[name] for name in names] for names in names_by_type.values()]

    def group_by_group() -> list[GroupResult]:
        return [accelerator.run_group(stages, group) for group in groups]

    def leaf_by_leaf() -> list[GroupResult]:
        return run_groups(stages, groups)

    found = by_platform(
        plain=lambda: [_run_group_plainly(stages, group) for group in groups],
        cpu=leaf_by_leaf if can_run(groups) else group_by_group,
        accelerator=group_by_group,
    )
    result = TreeResult({}, {})
    for names, group in zip(names_by_type.values(), found, strict=True):
        result.leaves.update(zip(names, group.leaves, strict=True))
        if group.measures is not None:
            result.measures[tuple(names)] = group.measures
    return result


def _run_group_plainly(stages: Stages, group: list[Leaf]) -> GroupResult:
    results, measures = zip(*(_run_plainly(stages, leaf) for leaf in group), strict=True)
    return GroupResult(list(results), jnp.stack(measures) if group[0].layout else None)


@jax.jit
def _run_plainly(stages: Stages, leaf: Leaf) -> tuple[LeafResult, Array | None]:
    leaf, measure = stages.update_buffers(leaf), None
    if layout := leaf.layout:
        sums = [square(x).sum(layout.summed_axes) for x in stages.norm_operands(leaf)]
        sums = lax.psum(sums, layout.axis_names) if layout.axis_names else sums
        measure = stages.rule.measure(sums)
    return stages.finish(leaf, measure), measure
