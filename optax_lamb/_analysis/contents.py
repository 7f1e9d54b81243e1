"""Follows the updates that masters have made through a traced program, to see if they arrive.

The update of a 16-bit leaf is mostly zero, and now and then a whole ULP, while the true step has
already gone into the master. So it may be passed on, or replaced for some elements, as freezing
does. Any arithmetic on it gives a wrong result.
"""

import enum
import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from optax_lamb._analysis.programs import (
    TracedUpdate,
    facts_through_calls,
    name_and_options,
)
from optax_lamb._base.arrays import is_traced
from optax_lamb._base.trees import Path


class Content(enum.Flag):
    """What the elements of an array may be. If they are of several kinds, it has all of those."""

    ZERO = enum.auto()
    ONE = enum.auto()
    INFINITY = enum.auto()
    REPLACEMENT = enum.auto()  # Any other constant, or minus a weight, which prunes that weight.
    WEIGHT = enum.auto()
    UNRELATED = enum.auto()  # Any other value that does not depend on an update.
    UPDATE = enum.auto()  # An update as its master made it.
    SHIFTED = enum.auto()  # Such an update plus an unrelated value.
    CHANGED = enum.auto()  # Any other value that depends on an update.


_MASK = Content.ZERO | Content.ONE
ALTERED = Content.SHIFTED | Content.CHANGED
_FROM_UPDATE = Content.UPDATE | ALTERED
# The name that a master gives its update. It shows in a trace, and compiles to nothing.
FROM_MASTER = "optax_lamb_update"
# These operations keep the elements in their order. `optax.flatten` splits one update into leaves.
_COPYING = {"broadcast_in_dim", "convert_element_type", "copy", "name", "reshape", "split"}
_COPYING |= {"device_put", "pvary", "reshard", "sharding_constraint", "stop_gradient"}
# After these, a mask is still a mask, but an update may belong to another element.
_MOVING = {"concatenate", "pad", "rev", "slice", "squeeze", "transpose"}
# These pick each element from some of their inputs. The others say from which.
_PICKING = {
    "select_n": slice(1, None),
    "scatter": slice(0, None, 2),
    "dynamic_update_slice": slice(0, 2),
}


def of_updates(traced: TracedUpdate, of_grads: Content) -> dict[Path, Content]:
    """The content of each leaf's update, if the transform is given gradients of this content."""
    by_tree = {"grads": of_grads, "params": Content.WEIGHT}
    inputs = [by_tree.get(slot.tree, Content.UNRELATED) for slot in traced.inputs]

    def as_operand(variable: Any, content: Content) -> Content:
        is_new_mask = _has_dtype(variable, bool) and content not in _MASK | _FROM_UPDATE
        return _MASK if is_new_mask else content

    rules = _of_constant, _of_operation, _picked, as_operand
    results = zip(traced.results, facts_through_calls(traced.program, inputs, *rules), strict=True)
    return {slot.path: content for slot, content in results if slot.tree == "updates"}


def is_masters_update(operation: JaxprEqn) -> bool:
    name, options = name_and_options(operation)
    return name == "name" and options["name"] == FROM_MASTER


def _of_operation(operation: JaxprEqn, inputs: list[Content]) -> Content:
    name, any_input = name_and_options(operation)[0], _any_of(inputs)
    if is_masters_update(operation):
        return Content.CHANGED if any_input & _FROM_UPDATE else Content.UPDATE
    if name in _COPYING or (name in _MOVING and not any_input & _FROM_UPDATE):
        return any_input
    if name in _PICKING:
        pickers = list(inputs)
        del pickers[_PICKING[name]]
        return _picked(inputs[_PICKING[name]], pickers)
    if _tests_finiteness(operation, inputs):  # Replacing what is not finite loses no step.
        return _MASK
    if name == "neg" and any_input is Content.WEIGHT:
        return Content.REPLACEMENT
    if name in ("add", "sub", "mul") and (content := _of_arithmetic(name, *inputs)):
        return content
    if any_input & _FROM_UPDATE or _may_underflow(operation):
        return Content.CHANGED
    return Content.UNRELATED


def _of_arithmetic(name: str, left: Content, right: Content) -> Content | None:
    """For the sums and products that are no more than a mask or a shift. None for the others."""
    if name == "sub" and left is Content.ONE and right in _MASK:
        return _MASK
    for own, other in [(left, right)] if name == "sub" else [(left, right), (right, left)]:
        if name == "mul":
            if other in _MASK:
                return (other & Content.ZERO) | (own if Content.ONE in other else Content.ZERO)
        elif other is Content.ZERO:
            return own
        elif own & _FROM_UPDATE and Content.CHANGED not in own and not other & _FROM_UPDATE:
            return Content.SHIFTED
    return None


def _picked(choices: Sequence[Content], pickers: Sequence[Content]) -> Content:
    """A choice that depends on an update, as a limit on its size does, changes it."""
    return Content.CHANGED if _any_of(pickers) & _FROM_UPDATE else _any_of(choices)


def _tests_finiteness(operation: JaxprEqn, inputs: list[Content]) -> bool:
    """`isnan` is traced as `x != x`, and `isinf` as a comparison with infinity."""
    if operation.primitive.name in ("eq", "ne"):
        return operation.invars[0] is operation.invars[1] or Content.INFINITY in inputs
    return operation.primitive.name == "is_finite"


def _may_underflow(operation: JaxprEqn) -> bool:
    """Whether it shrinks float16 values, so that a step could be lost before it reaches a master.

    Float16 has 10 bits of mantissa, so a factor of 2**-10 leaves its smallest normal value one bit.
    A factor that is computed, as by a schedule, may be as small.
    """
    name = operation.primitive.name
    if name not in ("mul", "div") or not _has_dtype(operation.outvars[0], jnp.float16):
        return False
    operands: Sequence[Any] = operation.invars
    if name == "div":
        return isinstance(operands[1], Literal) and abs(float(operands[1].val)) >= 2**10
    scalars = [x for x in operands if not x.aval.shape]
    is_scaled = len(scalars) == 1 or any(isinstance(x, Literal) for x in scalars)
    return is_scaled and all(abs(float(x.val)) <= 2**-10 for x in scalars if isinstance(x, Literal))


def _of_constant(value: Any) -> Content:
    if is_traced(value) or jax.dtypes.issubdtype(jax.typeof(value).dtype, jax.dtypes.extended):
        return Content.UNRELATED
    x = np.asarray(value)
    where = {Content.ZERO: x == 0, Content.ONE: x == 1, Content.INFINITY: np.isinf(x)}
    where[Content.REPLACEMENT] = ~functools.reduce(operator.or_, where.values())
    return _any_of(content for content, is_so in where.items() if is_so.any())


def _any_of(contents: Iterable[Content]) -> Content:
    return functools.reduce(operator.or_, contents, Content(0))


def _has_dtype(variable: Any, dtype: Any) -> bool:
    return getattr(variable.aval, "dtype", None) == np.dtype(dtype)
