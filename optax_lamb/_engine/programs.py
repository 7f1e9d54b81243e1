"""Goes through a traced program with facts about its arrays in place of their values."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

_Fact = TypeVar("_Fact")


def facts_of_results(
    program: ClosedJaxpr | Jaxpr,
    inputs: Sequence[_Fact],
    of_constant: Callable[[Any], _Fact],
    apply: Callable[[JaxprEqn, list[_Fact]], Sequence[_Fact]],
) -> list[_Fact]:
    """`apply` gives the facts about an operation's results, from those about its inputs."""
    jaxpr: Any = getattr(program, "jaxpr", program)
    facts = dict(zip(jaxpr.invars, inputs, strict=True))
    facts |= zip(jaxpr.constvars, map(of_constant, getattr(program, "consts", ())), strict=True)

    def read(x: Any) -> _Fact:
        return of_constant(x.val) if isinstance(x, Literal) else facts[x]

    for operation in jaxpr.eqns:
        results = apply(operation, [read(x) for x in operation.invars])
        facts |= zip(operation.outvars, results, strict=True)
    return [read(x) for x in jaxpr.outvars]
