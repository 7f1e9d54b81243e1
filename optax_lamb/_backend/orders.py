"""Sorts leaves into groups, and hands them to the order of work of the platform."""

import collections

import jax

from optax_lamb._backend import accelerator, cpu, plain
from optax_lamb._backend.fusion import by_platform
from optax_lamb._backend.task import GroupResult, Task, TreeResult
from optax_lamb._tree import Leaf


def run(task: Task, leaves: dict[str, Leaf]) -> TreeResult:
    """Does `task` with each of the leaves."""
    names_by_type = collections.defaultdict(list)
    for name, leaf in leaves.items():
        types = jax.tree.structure(leaf), *map(jax.typeof, jax.tree.leaves(leaf))
        names_by_type[types].append(name)
    groups = [[leaves[name] for name in names] for names in names_by_type.values()]

    def group_by_group() -> list[GroupResult]:
        return [accelerator.run_group(task, group) for group in groups]

    def leaf_by_leaf() -> list[GroupResult]:
        return cpu.run_groups(task, groups)

    found = by_platform(
        plain=lambda: [plain.run_group(task, group) for group in groups],
        cpu=leaf_by_leaf if cpu.can_run(groups) else group_by_group,
        accelerator=group_by_group,
    )
    result = TreeResult({}, {})
    for names, group in zip(names_by_type.values(), found, strict=True):
        result.leaves.update(zip(names, group.leaves, strict=True))
        if group.measures is not None:
            result.measures[tuple(names)] = group.measures
    return result
