"""Turns a traced loss into one flat list of operations on numbered values.

There are two kinds of value. A *weight* is the same for all micro-batches: a leaf of the parameters
or of the further arguments, a constant, or anything that is computed from those alone, such as a
cast. All other values are *data*, which each micro-batch has its own version of.

An operation on weights alone is not in the list. It is *repeated* wherever its result is needed, so
a model that casts all its weights at the start never holds a second copy of them.
"""

import collections
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from optax_lamb._analysis import programs
from optax_lamb._analysis.programs import name_and_options, operations_within
from optax_lamb._base.trees import Path, prefixes
from optax_lamb._layerwise import operations
from optax_lamb._layerwise.operations import Carry, Operation, Scan, Slice, Value

# These operations work on one layer of a stack just as they do on the whole.
_LAYER_BY_LAYER = {"convert_element_type", "copy", "device_put", "stop_gradient", "transpose"}
_LAYER_BY_LAYER |= {"pvary", "reshard", "sharding_constraint"}


class Program:
    """`traced` takes the leaves at `paths`, and returns the loss and then the leaves of its aux.

    Attributes:
        types: The shape and dtype of each value.
        operations: Those on data, in order. The last ones copy the `results`.
        weights: For each weight, the inputs of the loss that it is computed from.
        repeated: The operation that gives each weight, unless that is an input or is computed once.
        groups: For an input such as `layers/3/kernel`, the number of its layer, as text.
        axes: The *stacked* leaves of the parameters, each with the axis that a scan goes along.
        hidden_stacks: For a leaf that reaches a scan in some other way, the operation in between.
    """

    def __init__(
        self, traced: Any, paths: Sequence[Path], param_count: int, data: Collection[Value]
    ) -> None:
        self.paths, self.params = paths, range(param_count)
        self.types: list[Any] = list(traced.in_avals)
        self.weights = {x: frozenset([x]) for x in range(len(paths)) if x not in data}
        self.groups = _numbered_groups(paths, {x: self.size([x]) for x in self.weights})
        self.repeated: dict[Value, Operation] = {}
        self.axes: dict[Value, int] = {}
        self.hidden_stacks: dict[Value, str] = {}
        self.operations: list[Operation] = []
        self._made_by: dict[Value, Operation] = {}
        self._body: list[Operation] | None = None  # That of the scan which is being read.
        results = self._inline(traced, list(range(len(paths))))
        self.results = [self._copy(x) for x in results]

    def size(self, values: Collection[Value]) -> int:
        """In bytes."""
        return sum(self.types[x].size * self.types[x].dtype.itemsize for x in values)

    def _inline(self, program: programs.Program, inputs: list[Value]) -> list[Value]:
        return programs.facts_of_results(program, inputs, self._constant, self._add_equation)

    def _add_equation(self, equation: JaxprEqn, inputs: list[Value]) -> list[Value]:
        name, options = name_and_options(equation)
        if not all(map(operations.is_array_type, [*equation.invars, *equation.outvars])):
            raise TypeError(
                f"The loss uses a `jax.Ref` or another mutable object, in `{name}`, so `layerwise` "
                "cannot compute a layer again. Pass its value among the further arguments, and "
                "return the new value as aux."
            )
        if name == "name":  # It serves only a `jax.checkpoint` around it, and there is none left.
            return inputs
        if self._should_inline(equation, inputs):
            inputs = self._constrained(inputs, options.get("in_shardings"))
            results = self._inline(options["jaxpr"], inputs)
            return self._constrained(results, options.get("out_shardings"))
        outputs = [self._new(x.aval) for x in equation.outvars]
        if self._body is None and name == "scan" and self._open_scan(equation, inputs, outputs):
            return outputs
        if self._body is None and name != "scan":
            self._note_hidden(self._inputs_as_long_as_a_scan(equation, inputs), name)
        operation = self._as_operation(equation, inputs, outputs)
        self._add(operation, may_repeat=_may_repeat(operation))
        return outputs

    def _as_operation(
        self, equation: JaxprEqn, inputs: list[Value], outputs: list[Value]
    ) -> Operation:
        return operations.from_equation(equation, inputs, outputs)

    def _should_inline(self, equation: JaxprEqn, inputs: list[Value]) -> bool:
        """A `jax.checkpoint` within a layer stays, since it saves memory there."""
        name = name_and_options(equation)[0]
        if name not in programs.JITS | programs.CHECKPOINTS:
            return False
        if operations.has_callbacks(equation):
            return True
        if self._body is not None:
            return False
        if name in programs.JITS:
            return any(self.weights.get(x) or x in self.params for x in inputs)
        return self._holds_layers(equation, inputs)

    def _holds_layers(self, equation: JaxprEqn, inputs: list[Value]) -> bool:
        leaves = frozenset[Value]().union(*(self.weights.get(x, ()) for x in inputs))
        groups = {self.groups[x] for x in leaves if x in self.groups}
        return len(groups) > 1 or bool(self._inputs_as_long_as_a_scan(equation, inputs))

    def _inputs_as_long_as_a_scan(self, equation: JaxprEqn, inputs: list[Value]) -> list[Value]:
        """The weights that may be stacks for a scan within this operation."""
        if not (weights := [x for x in inputs if self.weights.get(x)]):
            return []
        scans = (x for x in operations_within(equation) if x.primitive.name == "scan")
        depths = {x.params["length"] for x in scans}
        return [x for x in weights if depths & set(self.types[x].shape)]

    def _note_hidden(self, weights: list[Value], obstacle: str) -> None:
        for weight in weights:
            self.hidden_stacks |= dict.fromkeys(self.weights.get(weight, ()), obstacle)

    def _open_scan(self, equation: JaxprEqn, inputs: list[Value], outputs: list[Value]) -> bool:
        """Adds a scan with its body in the open, if any weights are stacked for it."""
        body, depth = equation.params["jaxpr"], equation.params["length"]
        carries_start, stacks_start = parts_of_scan(equation)
        carry_count = stacks_start - carries_start
        origins = [self._origin(x) for x in inputs[stacks_start:]]
        for origin, _, _ in origins:
            if origin in self.repeated and (obstacle := self.repeated[origin].equation):
                self._note_hidden([origin], name_and_options(obstacle)[0])
        inputs_of_loss = (x for x, _, _ in origins if x < len(self.paths))
        if not depth or not any(x in self.weights or x in self.params for x in inputs_of_loss):
            return False
        self.axes = {x: axis for x, axis, _ in origins if x in self.params} | self.axes

        firsts = inputs[carries_start:stacks_start]
        firsts = [self._copy(x) if x in self.weights else x for x in firsts]
        constants = [self._computed_once(x) for x in inputs[:carries_start]]
        wholes = [self._computed_once(origin) for origin, _, _ in origins]
        self._body = []
        befores = [self._new(self.types[x]) for x in firsts]
        slices, layers = zip(*map(self._one_layer, wholes, origins), strict=True)
        results = self._inline(body, [*constants, *befores, *layers])
        afters = [self._copy(x) for x in results[:carry_count]]
        parts = [self._apply(lambda x: jnp.asarray(x)[None], x) for x in results[carry_count:]]
        carries = list(map(Carry, firsts, befores, afters, outputs))
        stacked = list(map(Slice, outputs[carry_count:], parts))
        scan = Scan(depth, equation.params["reverse"], self._body, carries, list(slices), stacked)
        self._body = None

        inputs, has_callbacks = [*constants, *firsts, *wholes], operations.has_callbacks(equation)
        self._add(Operation(inputs, outputs, _derivatives(scan), None, scan, has_callbacks))
        return True

    def _origin(self, stack: Value) -> tuple[Value, int, list[Operation]]:
        """What a scan's stack is a cast or a transpose of, its axis there, and those operations."""
        axis, between = 0, list[Operation]()
        while (operation := self._made_by.get(stack)) and len(operation.inputs) == 1:
            if not operation.equation or operation.equation.primitive.name not in _LAYER_BY_LAYER:
                break
            axis = operation.equation.params.get("permutation", {axis: axis})[axis]
            (stack,), between = operation.inputs, [operation, *between]
        return stack, axis, between

    def _one_layer(
        self, whole: Value, origin: tuple[Value, int, list[Operation]]
    ) -> tuple[Slice, Value]:
        """Adds to the body what turns one part of `whole` into the array that a layer expects."""
        _, axis, between = origin
        shape = [1 if i == axis else length for i, length in enumerate(self.types[whole].shape)]
        layer = part = self._new(self.types[whole].update(shape=tuple(shape)))
        if whole in self.weights:
            self.weights[part] = self.weights[whole]
        for operation in between:
            assert operation.equation
            result = self._new(self.types[operation.outputs[0]])
            self._add(operations.from_equation(operation.equation, [layer], [result]))
            layer = result
        return Slice(whole, part, axis), self._apply(lambda x: jnp.squeeze(x, 0), layer)

    def _computed_once(self, value: Value) -> Value:
        """The same array, as a weight that a scan is given and does not compute for each layer."""
        if value not in self.repeated:
            return value
        copy = self._copy(value)
        self.weights[copy] = self.weights[value]
        return copy

    def _constrained(self, values: list[Value], shardings: Sequence[Any] | None) -> list[Value]:
        """An inlined `jit` may have shardings of its own."""

        def of_value(value: Value, sharding: Any) -> Value:
            if not isinstance(sharding, jax.NamedSharding):
                return value
            is_explicit = sharding.mesh.explicit_axes
            place = jax.sharding.reshard if is_explicit else jax.lax.with_sharding_constraint
            traced = jax.make_jaxpr(lambda x: place(x, sharding))(self.types[value])
            return self._inline(traced, [value])[0]

        return list(map(of_value, values, shardings)) if shardings else values

    def _constant(self, constant: Any) -> Value:
        value = self._new(jax.typeof(constant))
        self._add(Operation([], [value], [], lambda: [constant]), may_repeat=True)
        return value

    def _copy(self, value: Value) -> Value:
        """The same array as data, with a number of its own."""
        return self._apply(jnp.asarray, value)

    def _apply(self, function: Callable[[Any], Any], value: Value) -> Value:
        """The result is given the type of `value`, though its shape may differ within a body."""
        result = self._new(self.types[value])
        pairs = [(value, result)] if operations.is_float(self.types[value]) else []
        self._add(Operation([value], [result], pairs, lambda x: [function(x)]))
        return result

    def _new(self, array_type: Any) -> Value:
        self.types.append(array_type)
        return len(self.types) - 1

    def _add(self, operation: Operation, may_repeat: bool = False) -> None:
        self._made_by |= dict.fromkeys(operation.outputs, operation)
        if self._body is not None:
            self._body.append(operation)
        elif may_repeat and all(x in self.weights for x in operation.inputs):
            leaves = frozenset[Value]().union(*(self.weights[x] for x in operation.inputs))
            self.weights |= dict.fromkeys(operation.outputs, leaves)
            self.repeated |= dict.fromkeys(operation.outputs, operation)
        else:
            self.operations.append(operation)


def _may_repeat(operation: Operation) -> bool:
    """Whether it is right, and cheap, to compute it again in each stage.

    A custom VJP need not be linear, so it must get its whole cotangent at once. Keys are split one
    from another, and each layer would repeat the splits of all that come before it.
    """
    if not (equation := operation.equation):
        return False
    results: list[Any] = [x.aval for x in equation.outvars]
    makes_keys = any(jnp.issubdtype(x.dtype, jax.dtypes.prng_key) for x in results)
    return not (makes_keys or operation.has_callbacks or operations.has_custom_vjp(equation))


def parts_of_scan(equation: JaxprEqn) -> tuple[int, int]:
    """Where its carries and its stacks start among its inputs, which begin with its constants.

    It returns its carries and then its stacks. Only a stack has one axis fewer in the body.
    """
    body = equation.params["jaxpr"]
    stacks_start = len(equation.invars) - _count_stacks(equation.invars, body.in_avals)
    carry_count = len(equation.outvars) - _count_stacks(equation.outvars, body.out_avals)
    return stacks_start - carry_count, stacks_start


def _count_stacks(outside: Sequence[Any], inside: Sequence[Any]) -> int:
    return sum(x.aval.ndim > y.ndim for x, y in zip(outside, inside, strict=True))


def _derivatives(scan: Scan) -> list[tuple[Value, Value]]:
    pairs = [pair for operation in scan.body for pair in operation.derivatives]
    for x in scan.carries:
        pairs += [(x.first, x.before), (x.after, x.before), (x.after, x.last)]
    pairs += [(x.whole, x.part) for x in scan.inputs]
    return pairs + [(x.part, x.whole) for x in scan.outputs]


def _numbered_groups(paths: Sequence[Path], sizes: Mapping[Value, int]) -> dict[Value, str]:
    """The first number in the path of each leaf that has a size.

    A number that stands for over a quarter of the model, as in `Encoder_0/Block_3`, is passed over
    if another one follows.
    """
    size_below: collections.Counter[Path] = collections.Counter()
    for leaf, size in sizes.items():
        size_below.update(dict.fromkeys(prefixes(paths[leaf]), size))
    groups = {}
    for leaf in sizes:
        for start in prefixes(paths[leaf])[1:]:
            if numbers := re.findall(r"\d+", start[-1]):
                groups[leaf] = " ".join(numbers)
                if size_below[start] <= size_below[()] / 4:
                    break
    return groups
