"""The forward half of `layerwise` alone, for any function."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, jaxpr_as_fun

from optax_lamb._analysis.programs import Inputs
from optax_lamb._base.arrays import is_on_host, on_device
from optax_lamb._base.trees import Path, Tree
from optax_lamb._layerwise import describing, operations, placement
from optax_lamb._layerwise.batches import MicroBatches
from optax_lamb._layerwise.forward import up_to_last_stage
from optax_lamb._layerwise.operations import Value
from optax_lamb._layerwise.passes import Passes
from optax_lamb._layerwise.program import Program, parts_of_scan
from optax_lamb._layerwise.stages import make_plan
from optax_lamb._layerwise.streaming import require_sound_jax
from optax_lamb._layerwise.traffic import Traffic


def streamed(function: Callable[..., Any]) -> Callable[..., Any]:
    """Runs `function` on arguments that are partly in the host's memory, as for evaluation.

    It finds the layers as `layerwise` does. While the device works on one of them, the next one's
    weights arrive, so the model may be larger than the device. The function may generate its tokens
    in a loop. It must be one that JAX can trace, and its results are on the device. Jit what this
    returns. With nothing on the host, that just calls `function`.

    Examples:
        >>> def predict(layers, x):
        ...     return jax.lax.scan(lambda x, weight: (weight * x, None), x, layers)[0]
        >>> layers = jax.device_put(jnp.array([2.0, 3.0, 4.0]), jax.memory.Space.Host)
        >>> float(jax.jit(optax_lamb.streamed(predict))(layers, 1.0))
        24.0
    """
    if not callable(function):
        raise TypeError(f"`function` must be a function; got a {type(function).__name__}.")

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        placement.require_true_types(*args, *kwargs.values())
        given = Inputs((args, kwargs))
        if not any(map(is_on_host, given.arrays)):
            return function(*args, **kwargs)
        require_sound_jax()

        def of_arrays(*arrays: Array) -> Tree:
            args, kwargs = given.tree_with(arrays)
            return function(*args, **kwargs)

        paths_within_arguments = [path[2:] for path in given.paths()]
        return _call(of_arrays, given.arrays, paths_within_arguments)

    return wrapped


def _call(function: Callable[..., Tree], arrays: Sequence[Array], paths: Sequence[Path]) -> Tree:
    """The arrays on the host are the weights, and all others are the data of one micro-batch."""
    types = jax.make_jaxpr(lambda: list(map(on_device, arrays)))().out_avals
    with jax.disable_jit(False):  # That would unroll the scans.
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*types)
    program = _ForwardProgram(traced, paths, arrays)
    if not program.results:
        return shapes
    plan, traffic = make_plan(program, ()), Traffic()
    describing.warn_if_little_is_streamed(plan)
    passes = Passes(MicroBatches((), (), (), None, None), None)
    values = {i: x if is_on_host(x) else jnp.expand_dims(x, 0) for i, x in enumerate(arrays)}
    values, last = up_to_last_stage(plan, passes, traffic, values, False), plan.stages[-1]
    outputs = passes.forward(last.forward, traffic.load(last.whole_inputs(last.forward, values))[0])
    return jax.tree.unflatten(jax.tree.structure(shapes), [outputs[x][0] for x in program.results])


class _ForwardProgram(Program):
    """A loop that runs the whole model in each turn, as generation does, streams it in each."""

    def __init__(self, traced: Any, paths: Sequence[Path], arrays: Sequence[Array]) -> None:
        self._on_host = {i: x for i, x in enumerate(arrays) if is_on_host(x)}
        super().__init__(traced, paths, 0, set(range(len(arrays))) - set(self._on_host))

    def _constant(self, constant: Any) -> Value:
        """An array is data. If the function closes over its batch, it has no other."""
        value = super()._constant(constant)
        return self._copy(value) if np.ndim(constant) and self._body is None else value

    def _as_operation(
        self, equation: JaxprEqn, inputs: list[Value], outputs: list[Value]
    ) -> operations.Operation:
        loop = _LOOPS.get(equation.primitive.name)
        if not loop or self._body is not None or not self._holds_layers(equation, inputs):
            return super()._as_operation(equation, inputs, outputs)
        # The operation does not list these among its inputs, so they are not fetched for it.
        hosted = {at: x for at, x in enumerate(inputs) if x in self._on_host}
        others = {at: x for at, x in enumerate(inputs) if at not in hosted}
        paths = [self.paths[hosted[at]] if at in hosted else () for at in range(len(inputs))]

        def function(*given: Array) -> Sequence[Array]:
            arrays = dict(zip(others, given, strict=True))
            arrays |= {at: self._on_host[x] for at, x in hosted.items()}
            return loop(equation, [(arrays[at], path) for at, path in enumerate(paths)])

        has_callbacks = operations.has_callbacks(equation)
        return operations.Operation([*others.values()], outputs, [], function, None, has_callbacks)


_Operands = list[tuple[Array, Path]]


def _streamed_body(body: Any, constants: _Operands) -> Callable[..., list[Array]]:
    """A function of the body's inputs after these constants."""

    def function(*others: Array) -> list[Array]:
        arrays, paths = [x for x, _ in constants], [path for _, path in constants]
        results: list[Array] = _call(
            jaxpr_as_fun(body), [*arrays, *others], paths + [()] * len(others)
        )
        return results

    return function


def _scan(equation: JaxprEqn, operands: _Operands) -> list[Array]:
    carries_start, stacks_start = parts_of_scan(equation)
    body = _streamed_body(equation.params["jaxpr"], operands[:carries_start])
    carry = [on_device(x) for x, _ in operands[carries_start:stacks_start]]

    def take_turn(carry: list[Array], parts: list[Array]) -> tuple[list[Array], list[Array]]:
        results = body(*carry, *parts)
        return results[: len(carry)], results[len(carry) :]

    options = {name: equation.params[name] for name in ("length", "reverse")}
    carry, stacks = lax.scan(take_turn, carry, [x for x, _ in operands[stacks_start:]], **options)
    return [*carry, *stacks]


def _while(equation: JaxprEqn, operands: _Operands) -> list[Array]:
    options = equation.params
    body_start = options["cond_nconsts"]
    carries_start = body_start + options["body_nconsts"]
    goes_on = _streamed_body(options["cond_jaxpr"], operands[:body_start])
    body = _streamed_body(options["body_jaxpr"], operands[body_start:carries_start])
    carry = [on_device(x) for x, _ in operands[carries_start:]]
    return lax.while_loop(lambda x: goes_on(*x)[0], lambda x: body(*x), carry)


_LOOPS = {"scan": _scan, "while": _while}
