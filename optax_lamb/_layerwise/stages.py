"""Cuts a program into *stages*, and works out after which stage each leaf can be stepped.

The forward pass keeps only the data that crosses a cut, and the backward pass computes one stage
again at a time. A scan over stacked leaves is a stage of its own. All cuts give the same numbers,
so a poor one costs only memory. Everything here is plain data: nothing is traced or run.
"""

import collections
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple

from optax_lamb._layerwise.operations import Operation, Scan, Value, is_float
from optax_lamb._layerwise.program import Program


class Piece(NamedTuple):
    """Some operations, as a function from `weights` and `data` to `outputs`."""

    operations: list[Operation]
    weights: list[Value]
    data: list[Value]
    outputs: list[Value]
    varied: frozenset[Value]  # The inputs that get a gradient.
    is_once: bool  # If it gives weights for a scan, it runs once for all micro-batches.

    @property
    def inputs(self) -> list[Value]:
        return self.weights + self.data


class Stage(NamedTuple):
    """For a scan, both pieces are those of one layer."""

    forward: Piece
    backward: Piece  # Only what gives the outputs that have a gradient, and no callback.
    scan: Scan | None
    # The leaves that are stepped during the scan, each with the value that is one layer of it.
    streamed: dict[Value, Value]
    finished: list[Value]  # The other floats that no earlier stage reads in the backward pass.

    def whole_inputs(self, piece: Piece, values: Mapping[Value, Any]) -> dict[Value, Any]:
        """Those of the `values` that the piece reads whole. In a scan, they serve every layer."""
        # The forward pass saves the carries of all layers under the number of one.
        carries = {x.before for x in self.scan.carries} if self.scan else ()
        return {x: values[x] for x in piece.inputs if x in values and x not in carries}


class Plan(NamedTuple):
    program: Program
    stages: list[Stage]  # The last one gives the program's results.
    active: set[Value]  # The values through which a needed gradient flows.


def make_plan(program: Program, needed: Collection[Value]) -> Plan:
    """`needed` are the leaves whose gradients are wanted."""
    operations = _required(program.operations, program.results)
    pairs = [x for y in (*operations, *set(program.repeated.values())) for x in y.derivatives]
    active = _reached(needed, pairs) & _reached(program.results[:1], [x[::-1] for x in pairs])

    stages, wanted = list[Stage](), set(program.results)
    # The copies of the results all belong to the last stage.
    chosen = choose_cuts(program, operations[: -len(program.results)])
    cuts = sorted({0, *chosen, *_forced_cuts(program, operations)})
    for start, end in reversed(list(itertools.pairwise([*cuts, len(operations)]))):
        stage = _stage(program, operations[start:end], wanted, active)
        wanted |= set(operations[start].inputs if stage.scan else stage.forward.inputs)
        stages.insert(0, stage)
    _assign_leaves(program, stages)
    return Plan(program, stages, active)


def choose_cuts(program: Program, operations: Sequence[Operation]) -> set[int]:
    """Cuts between the layers of unrolled code. Each is the index of the operation after it.

    A layer starts where a leaf with a new number is first used. Somewhere since the previous use of
    a leaf, the least data is alive, and the cut goes there.
    """
    alive = _bytes_alive_before(program, operations)
    leaves_of = [
        sorted({leaf for x in operation.inputs for leaf in program.weights.get(x, ())})
        for operation in operations
    ]
    unused = {leaf for leaves in leaves_of for leaf in leaves}
    numbered_left = len(unused & program.groups.keys())
    cuts, group, previous = set(), None, None
    for index, leaves in enumerate(leaves_of):
        new = [x for x in leaves if x in unused]
        # After the last layer, a leaf that is used again counts too, as a tied head does.
        if telling := new or ([] if numbered_left else leaves):
            if previous is not None and program.groups.get(telling[0]) != group:
                cuts.add(min(range(index, previous, -1), key=alive.__getitem__))
            group = program.groups.get(telling[0])
        unused.difference_update(new)
        numbered_left -= sum(x in program.groups for x in new)
        previous = None if operations[index].scan else index if leaves else previous
    return cuts


def _forced_cuts(program: Program, operations: Sequence[Operation]) -> set[int]:
    """Those around each scan, and around the operations that give it weights."""
    kinds = [y if y.scan else any(x in program.weights for x in y.outputs) for y in operations]
    return {index for index in range(1, len(kinds)) if kinds[index] != kinds[index - 1]}


def _bytes_alive_before(program: Program, operations: Sequence[Operation]) -> list[int]:
    last_use = {x: index for index, operation in enumerate(operations) for x in operation.inputs}
    alive = [0]
    for index, operation in enumerate(operations):
        born = [x for x in operation.outputs if x in last_use]
        dead = {x for x in operation.inputs if last_use[x] == index and x not in program.weights}
        alive.append(alive[-1] + program.size(born) - program.size(dead))
    return alive


def _stage(
    program: Program, operations: list[Operation], wanted: set[Value], active: set[Value]
) -> Stage:
    """`wanted` are the values that later stages read."""
    if scan := operations[0].scan:
        scan = scan._replace(outputs=[x for x in scan.outputs if x.whole in wanted])
        operations = scan.body
        outputs = [x.after for x in scan.carries] + [x.part for x in scan.outputs]
    else:
        outputs = [x for operation in operations for x in operation.outputs if x in wanted]
    with_gradient = [x for x in outputs if x in active]
    silent = [x.without_callbacks() for x in operations] if with_gradient else []
    backward = _piece(program, silent, with_gradient, active)
    return Stage(_piece(program, operations, outputs, backward.varied), backward, scan, {}, [])


def _piece(
    program: Program, operations: list[Operation], outputs: list[Value], active: Set[Value]
) -> Piece:
    """The `operations` that the `outputs` require, after the repeated ones that those read."""
    operations = _required(operations, outputs)
    repeated, unread = set[Operation](), [x for y in operations for x in y.inputs]
    while unread:
        if (operation := program.repeated.get(unread.pop())) and operation not in repeated:
            repeated.add(operation)
            unread += operation.inputs
    # Values are numbered in the order in which they are made.
    operations = sorted(repeated, key=lambda x: x.outputs) + operations
    made = {x for operation in operations for x in operation.outputs}
    inputs = sorted({x for operation in operations for x in operation.inputs} - made)
    weights = [x for x in inputs if x in program.weights]
    data = [x for x in inputs if x not in program.weights]
    varied, is_once = frozenset(active & set(inputs)), any(x in program.weights for x in outputs)
    return Piece(operations, weights, data, outputs, varied, is_once)


def _required(operations: Sequence[Operation], outputs: Iterable[Value]) -> list[Operation]:
    required, wanted = [], set(outputs)
    for operation in reversed(operations):
        if not wanted.isdisjoint(operation.outputs) or operation.has_callbacks:
            required.append(operation)
            wanted.update(operation.inputs)
    return required[::-1]


def _reached(starts: Iterable[Value], pairs: Iterable[tuple[Value, Value]]) -> set[Value]:
    following = collections.defaultdict(list)
    for source, target in pairs:
        following[source].append(target)
    reached, new = set[Value](), set(starts)
    while new:
        reached |= new
        new = {target for source in new for target in following[source]} - reached
    return reached


def _assign_leaves(program: Program, stages: list[Stage]) -> None:
    """Fills in `streamed` and `finished`. No leaf may change while a stage has yet to read it."""
    readings = collections.defaultdict(list)
    for stage in stages:
        slices = {x.part: x for x in stage.scan.inputs} if stage.scan else {}
        for value in stage.backward.weights:
            own = slices.get(value)
            readings[own.whole if own else value].append((stage, own))
    # A leaf with no gradient may still decay. It is stepped where it is used, so that the leaves of
    # a large tower do not all come to the device at once.
    used_in = {x: stage for stage in reversed(stages) for x in stage.forward.weights}
    for leaf in (x for x in program.params if is_float(program.types[x])):
        (stage, own), *others = readings[leaf] or [(used_in.get(leaf, stages[0]), None)]
        if own and own.axis == program.axes[leaf] and not others:
            stage.streamed[leaf] = own.part
        else:
            stage.finished.append(leaf)
