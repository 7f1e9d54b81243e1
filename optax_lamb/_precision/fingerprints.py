"""Sums up how a program computes each of its results, so that two results can be compared."""

import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from optax_lamb._engine.programs import facts_of_results
from optax_lamb._math.rounding import HALF_DTYPES

# They only move elements about, and which of them a step needs depends on its shapes.
_MOVING = {"broadcast_in_dim", "concatenate", "pad", "reshape", "slice", "split", "squeeze"}
_MOVING |= {"stack", "transpose", "unstack"}
_MOST_FACTORS = 128  # A constant up to this size may hold a rate for each layer.


class Fingerprint(NamedTuple):
    formula: int  # A hash of all that goes into the result. It is equal only for equal shapes.
    # The kinds of arithmetic that go into it, and the factors of any in 16 bits. They are equal for
    # arrays of any size that take the same way through a stack.
    operations: frozenset[Hashable] = frozenset()

    @classmethod
    def of(
        cls, label: Hashable, inputs: Sequence["Fingerprint"], own: Iterable[Hashable] = ()
    ) -> "Fingerprint":
        """That of something that is made from `inputs`, and adds its `own` operations to theirs."""
        formula = hash((label, *(x.formula for x in inputs)))
        return cls(formula, frozenset(own).union(*(x.operations for x in inputs)))


def of_results(program: ClosedJaxpr, given: Sequence[Fingerprint]) -> list[Fingerprint]:
    """The fingerprint of each result, from those that are `given` for the inputs."""

    @functools.cache  # A jitted function is called for many leaves.
    def run(program: Any, *inputs: Fingerprint) -> list[Fingerprint]:
        return facts_of_results(program, inputs, _of_constant, apply)

    def apply(operation: JaxprEqn, inputs: list[Fingerprint]) -> list[Fingerprint]:
        name, options = operation.primitive.name, operation.params
        if name in ("jit", "pjit", "custom_jvp_call"):
            return run(options.get("jaxpr") or options["call_jaxpr"], *inputs)
        if options.get("branches_platforms"):  # The last is the plain order, which ignores sizes.
            return run(options["branches"][-1], *inputs[1:])
        if name == "cond":  # Its first input picks the branch.
            branches = [run(branch, *inputs[1:]) for branch in options["branches"]]
            return [Fingerprint.of(name, [inputs[0], *x]) for x in zip(*branches, strict=True)]
        whole = Fingerprint.of((name, str(options)), inputs, _arithmetic_of(operation))
        return [Fingerprint.of(i, [whole]) for i in range(len(operation.outvars))]

    return run(program, *given)


def _arithmetic_of(operation: JaxprEqn) -> Iterable[Hashable]:
    name = operation.primitive.name
    for result in operation.outvars:
        dtype = getattr(result.aval, "dtype", np.dtype(bool))
        if name not in _MOVING and jnp.issubdtype(dtype, jnp.inexact):
            numbers = [str(x.val) for x in operation.invars if isinstance(x, Literal)]
            yield name, dtype, *(numbers if dtype in HALF_DTYPES else ())


def _of_constant(value: Any) -> Fingerprint:
    """A large constant's values do not count. Nor do those of a salt, which is a uint32."""
    dtype, shape = getattr(value, "dtype", type(value)), np.shape(value)
    counts = np.size(value) <= _MOST_FACTORS and dtype != np.uint32
    return Fingerprint(hash((str(dtype), shape, repr(value) if counts else None)))
