"""Finds weight decay that is added to a gradient in 16 bits, on its way to a master.

The gradient already is a 16-bit value. So a term of less than half its ULP is rounded away in every
step, before a master could keep it. Scaling a gradient, as clipping does, loses no such term.
"""

from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn, Literal

from optax_lamb._analysis.contents import is_masters_update
from optax_lamb._analysis.programs import TracedUpdate, facts_through_calls
from optax_lamb._base.arrays import DTYPES_16BIT
from optax_lamb._base.trees import Path


class _Origin(NamedTuple):
    """What an array was computed from. Each field holds the paths of some leaves."""

    gradients: frozenset[Path] = frozenset()
    weights: frozenset[Path] = frozenset()
    rounded_terms: frozenset[Path] = frozenset()  # A 16-bit sum has taken in these weights.
    lost_terms: frozenset[Path] = frozenset()  # Such a sum has gone on to a master.


def leaves_whose_decay_is_lost(traced: TracedUpdate) -> set[Path]:
    inputs = [
        _Origin(*(frozenset([x.path] if x.tree == tree else []) for tree in ("grads", "params")))
        for x in traced.inputs
    ]
    results = facts_through_calls(
        traced.program, inputs, lambda _: _Origin(), _of_operation, lambda each, _: _joined(*each)
    )
    return set(_joined(*results).lost_terms)


def _of_operation(operation: JaxprEqn, inputs: list[_Origin]) -> _Origin:
    name, origin = operation.primitive.name, _joined(*inputs)
    if is_masters_update(operation):
        return origin._replace(lost_terms=origin.rounded_terms)
    if name == "mul" and any(map(_is_zero, operation.invars)):  # A decay that is turned off.
        return _Origin()
    result: Any = operation.outvars[0].aval if name in ("add", "sub") else None
    if result is not None and result.dtype in DTYPES_16BIT and origin.gradients:
        terms = (x.weights for x in inputs if not x.gradients)
        return origin._replace(rounded_terms=origin.rounded_terms.union(*terms))
    return origin


def _is_zero(variable: object) -> bool:
    return isinstance(variable, Literal) and not np.any(variable.val)


def _joined(*origins: _Origin) -> _Origin:
    return _Origin(*(frozenset().union(*fields) for fields in zip(*origins, strict=True)))
