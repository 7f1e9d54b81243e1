"""One operation of a traced loss, and all that differs between versions of JAX in running it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from optax_lamb._analysis.programs import (
    Sources,
    called_programs,
    facts_of_results,
    name_and_options,
    operations_within,
)

Value = int  # Each array of the loss has a number. The leaves of the parameters come first.
Function = Callable[..., Sequence[Array]]


class Carry(NamedTuple):
    """An array that a scan hands from layer to layer."""

    first: Value  # What the scan is given.
    before: Value  # What a layer is given.
    after: Value  # What a layer returns.
    last: Value  # What the scan returns.


class Slice(NamedTuple):
    """An array of which each layer has one part. The part keeps the `axis`, with a length of 1."""

    whole: Value
    part: Value
    axis: int = 0


class Scan(NamedTuple):
    """A `lax.scan` over stacked leaves. Its body reads its constants by their own numbers."""

    depth: int
    reverse: bool
    body: list["Operation"]
    carries: list[Carry]
    inputs: list[Slice]
    outputs: list[Slice]


@dataclasses.dataclass(eq=False)
class Operation:
    inputs: list[Value]
    outputs: list[Value]
    # The pairs `(a, b)` of values for which `b` can have a derivative with respect to `a`.
    derivatives: list[tuple[Value, Value]]
    function: Function | None = None  # None for a scan, which `scans.py` runs a layer at a time.
    scan: Scan | None = None
    has_callbacks: bool = False
    equation: JaxprEqn | None = None  # None for an operation that we have added.

    def without_callbacks(self) -> "Operation":
        """The same, to be computed again in the backward pass."""
        if not (self.has_callbacks and self.equation):
            return self
        silent = _without_callbacks(self.equation)
        if self.outputs and has_callbacks(silent):
            raise ValueError(
                f"The loss has a side effect in `{name_and_options(silent)[0]}` that `layerwise` "
                "would repeat when it computes a layer again. Use `jax.debug.callback`, or do that "
                "work outside the loss and pass its result in the batch."
            )
        return dataclasses.replace(self, function=_as_function(silent), has_callbacks=False)


def from_equation(equation: JaxprEqn, inputs: list[Value], outputs: list[Value]) -> Operation:
    sources = _derivative_sources(equation, [Sources([x]) for x in inputs])
    pairs = [(x, output) for output, found in zip(outputs, sources, strict=True) for x in found]
    function = _as_function(equation)
    return Operation(inputs, outputs, pairs, function, None, has_callbacks(equation), equation)


def has_callbacks(equation: JaxprEqn) -> bool:
    return bool(equation.effects) and any(
        _is_only_an_effect(x) or x.primitive.name == "io_callback"
        for x in operations_within(equation)
    )


def has_custom_vjp(equation: JaxprEqn) -> bool:
    names = (name_and_options(x)[0].lower().replace("_", "") for x in operations_within(equation))
    return any("customvjp" in name for name in names)


def is_float(array_type: Any) -> bool:
    return jnp.issubdtype(array_type.dtype, jnp.inexact)


def is_array_type(variable: Any) -> bool:
    """False for a `jax.Ref`, for example."""
    return isinstance(variable.aval, jax.core.ShapedArray)


def _as_function(equation: JaxprEqn) -> Function:
    def function(*inputs: Array) -> Sequence[Array]:
        options: Any = equation.primitive.get_bind_params(equation.params)
        # Older versions of JAX pass a primitive's inner functions ahead of its arrays.
        functions, options = options if isinstance(options, tuple) else ((), options)
        # Errors and profiles then show the user's lines and scopes.
        scopes = source_info_util.current_name_stack() + equation.source_info.name_stack
        source = source_info_util.user_context(equation.source_info.traceback, name_stack=scopes)
        with source, equation.ctx.manager:
            result = equation.primitive.bind(*functions, *inputs, **options)
        return result if equation.primitive.multiple_results else [result]

    return function


def _is_only_an_effect(equation: JaxprEqn) -> bool:
    """As `jax.debug.print` is."""
    return bool(equation.effects) and not equation.outvars


def _without_callbacks(equation: JaxprEqn) -> JaxprEqn:
    def of_option(x: Any) -> Any:
        if isinstance(x, Jaxpr):
            kept = [_without_callbacks(y) for y in x.eqns if not _is_only_an_effect(y)]
            return x.replace(eqns=kept)
        if isinstance(x, ClosedJaxpr):
            return x.replace(jaxpr=of_option(x.jaxpr))
        return tuple(map(of_option, x)) if type(x) is tuple else x

    if not has_callbacks(equation):
        return equation
    return equation.replace(params={name: of_option(x) for name, x in equation.params.items()})


def _derivative_sources(equation: JaxprEqn, inputs: list[Sources]) -> list[Sources]:
    """For each result, the sources of those inputs that it can have a derivative for.

    A source is left out only where that is proved, so a loop or a custom derivative keeps them all.
    """
    programs, picking = called_programs(equation)
    variables = (x for program in programs for inner in program.eqns for x in inner.outvars)
    if programs and all(map(is_array_type, variables)):  # Data could flow through a ref unseen.
        branches = [
            facts_of_results(x, inputs[picking:], lambda _: Sources(), _derivative_sources)
            for x in programs
        ]
        return [Sources().union(*choices) for choices in zip(*branches, strict=True)]
    found = Sources() if equation.primitive.name == "stop_gradient" else Sources().union(*inputs)
    return [found if is_float(x.aval) else Sources() for x in equation.outvars]
