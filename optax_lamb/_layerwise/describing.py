"""Says what the stages of a plan keep in memory, and why."""

import itertools
import warnings
from collections.abc import Iterable

from optax_lamb._base.trees import name_of
from optax_lamb._layerwise.operations import Value
from optax_lamb._layerwise.stages import Plan, Stage

_LARGE_MODEL = 10**9  # In bytes of gradients. Below that, the user's memory is hardly at stake.
_NUMBER_THEM = "Scan over stacked layers, or number them in the tree, as in `layers/3/kernel`."


def describe(plan: Plan, micro_batches: int) -> str:
    rows: list[tuple[str, ...]] = [
        ("Stage", "Layers", "Weights", "Gradients", "Saved inputs", "Leaves")
    ]
    for stage, held in zip(plan.stages, _held_gradients(plan), strict=True):
        leaves = [*stage.streamed, *stage.finished]
        sizes = plan.program.size(leaves), held, micro_batches * _saved_inputs(plan, stage)
        layers = str(stage.scan.depth) if stage.scan else ""
        if leaves or sizes[-1]:  # Any other stage only prepares the inputs of a scan.
            rows.append((str(len(rows)), layers, *map(_in_words, sizes), _names(plan, leaves)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join([*map(str.rjust, row[:-1], widths), row[-1]]).rstrip() for row in rows]
    return "\n".join(lines + _reasons(plan))


def warn_if_little_is_saved(plan: Plan) -> None:
    total = plan.program.size([x for x in plan.program.params if x in plan.active])
    if total >= _LARGE_MODEL and (held := max(_held_gradients(plan))) > total / 2:
        warnings.warn(
            f"`layerwise` saves little memory: one stage holds {_in_words(held)} of the "
            f"{_in_words(total)} of gradients. {' '.join(_reasons(plan) or [_NUMBER_THEM])} "
            "`trainer.describe` lists the stages.",
            stacklevel=4,
        )


def warn_if_little_is_streamed(plan: Plan) -> None:
    """For `streamed`, whose weights are the arrays on the host."""
    leaves = {x for x in plan.program.weights if x < len(plan.program.paths)}
    total = plan.program.size(leaves)
    largest = max((leaves & set(x.forward.weights) for x in plan.stages), key=plan.program.size)
    if total >= _LARGE_MODEL and (held := plan.program.size(largest)) > total / 2:
        warnings.warn(
            f"`streamed` brings {_in_words(held)} of the {_in_words(total)} on the host to the "
            f"device at once: {_names(plan, largest)}. {_NUMBER_THEM} Cast or reshape a layer's "
            "weights within any loop that uses them.",
            stacklevel=4,
        )


def _whole_gradients(stage: Stage) -> set[Value]:
    """The weights whose whole gradients this stage adds to."""
    wholes = {x.part: x.whole for x in stage.scan.inputs} if stage.scan else {}
    weights = {wholes.get(x, x) for x in stage.backward.weights if x in stage.backward.varied}
    return weights - set(stage.streamed)


def _held_gradients(plan: Plan) -> list[int]:
    """For each stage, the bytes of gradients that exist during it, in the dtypes of the weights."""
    held, sizes = set[Value](), []
    for stage in reversed(plan.stages):
        held |= _whole_gradients(stage)
        streamed = plan.program.size([x for x in stage.streamed if x in plan.active])
        sizes.append(plan.program.size(held) + streamed // (stage.scan.depth if stage.scan else 1))
        held -= {*stage.finished, *stage.backward.outputs}
    return sizes[::-1]


def _saved_inputs(plan: Plan, stage: Stage) -> int:
    """The bytes of one micro-batch's data that wait for this stage's backward pass."""
    if not (scan := stage.scan):
        return plan.program.size(stage.backward.data)
    for_each_layer = {x.before for x in scan.carries} | {x.part for x in scan.inputs}
    return sum(
        plan.program.size([x]) * (scan.depth if x in for_each_layer else 1)
        for x in stage.backward.data
    )


def _reasons(plan: Plan) -> list[str]:
    """A sentence for each kind of leaf whose gradient is kept for longer than one layer's turn."""
    program, reasons = plan.program, {}
    wholes = [x for stage in plan.stages for x in _whole_gradients(stage)]
    for leaf in sorted(set(wholes) & set(program.params)):
        if leaf in program.axes:
            reasons[leaf] = (
                "stacked, but also used outside one scan. The whole gradient is kept, and then "
                "stepped one layer at a time."
            )
        elif obstacle := program.hidden_stacks.get(leaf):
            reasons[leaf] = (
                f"`{obstacle}` stands between the leaf and a scan, so it is stepped whole. Move "
                "that into the scan's body."
            )
        elif wholes.count(leaf) > 1:
            reasons[leaf] = "used in several stages, so the gradient is kept between them."
    by_reason = itertools.groupby(sorted(reasons, key=reasons.__getitem__), reasons.__getitem__)
    return [f"{_names(plan, leaves)}: {reason}" for reason, leaves in by_reason]


def _names(plan: Plan, leaves: Iterable[Value]) -> str:
    paths = [plan.program.paths[x] for x in sorted(leaves)]
    shared = itertools.takewhile(lambda keys: len(set(keys)) == 1, zip(*paths, strict=False))
    if len(paths) > 1 and (start := tuple(keys[0] for keys in shared)):
        return f"{name_of(start)}/... ({len(paths)} leaves)"
    more = f" and {len(paths) - 3} more" if len(paths) > 3 else ""
    return ", ".join(map(name_of, paths[:3])) + more


def _in_words(size: int) -> str:
    power = min((len(str(size)) - 1) // 3, 3)
    return f"{size / 1000**power:.{1 if power else 0}f} {('B', 'kB', 'MB', 'GB')[power]}"
