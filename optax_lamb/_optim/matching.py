"""Which array of one optimizer's state belongs in which place of another's."""

import collections
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

from optax_lamb._optim.adam import PackedAdamState
from optax_lamb._optim.sgd import MomentumSgdState
from optax_lamb._optim.states import Slot, slots
from optax_lamb._optim.trust import TrustRatioState
from optax_lamb._optim.weights import is_residual
from optax_lamb._tree import Tree, checks, dtype_of
from optax_lamb._tree.leaf import is_trainable

_OPTIMIZERS = (optax.ScaleByAdamState, MomentumSgdState, optax.TraceState)
INJECTED = (optax.InjectHyperparamsState, optax.InjectStatefulHyperparamsState)
_REMEDY = "Give `tx` the same parts and leaves as the old optimizer, or start afresh with `init`."
Slots = list[tuple[Slot, Any]]


def match(old: Slots, wanted: Slots, has_masters: bool) -> dict[int, Any]:
    """The old array for each place in `wanted` that has one. What does not fit is refused."""
    left = {i: slot for i, (slot, _) in enumerate(old) if not _is_remade(slot)}
    sources: dict[int, Any] = {}
    for detail in (4, 3):  # First within the same groups, and then across them.
        queues = collections.defaultdict(list)
        for i, slot in left.items():
            if detail == 4 or not _counts_steps(slot):
                queues[slot[:detail]].append(i)
        for at, (slot, _) in enumerate(wanted):
            queue = queues[slot[:detail]]
            if at not in sources and queue and (detail == 4 or len(queue) == 1):
                sources[at] = old[queue[0]][1]
                del left[queue.pop(0)]

    if not has_masters:
        left |= {i: slot for i, (slot, _) in enumerate(old) if is_residual(slot)}
    counts = [(slot, x) for slot, x in old if _counts_steps(slot)]
    for slot in left.values():
        if _counts_steps(slot):
            _common_count(counts)
        elif slot.kind is not TrustRatioState and slot.field != "rounding_step":
            raise ValueError(f"`tx` has no place for the state's {slot}. {_REMEDY}")
    for at, (slot, like) in enumerate(wanted):
        if at in sources:
            x = sources[at]
            if (np.shape(x), _family(slot, x)) == (like.shape, _family(slot, like)):
                continue
            if slot.kind is not TrustRatioState:
                raise ValueError(
                    f"The state's {slot} is {dtype_of(x)}{list(np.shape(x))}, but `tx` keeps "
                    f"{like.dtype}{list(like.shape)}. {_REMEDY}"
                )
            del sources[at]
        elif counts and (_counts_steps(slot) or slot.field == "rounding_step"):
            sources[at] = _common_count(counts) if _counts_steps(slot) else counts[0][1]
        elif slot.kind in _OPTIMIZERS and slot.field != "count":
            raise ValueError(f"The state lacks {slot}, which `tx` needs. {_REMEDY}")
    return sources


def _is_remade(slot: Slot) -> bool:
    return is_residual(slot) or (slot.kind is TrustRatioState and slot.field != "layer_ratios")


def _counts_steps(slot: Slot) -> bool:
    """Optax counts steps once for the moments and once for each schedule."""
    return slot.field == "count" and (
        slot.kind in _OPTIMIZERS + INJECTED or not slot.kind._fields[1:]
    )


def _common_count(counts: Slots) -> Any:
    (first, count), *others = counts
    for slot, other in others:
        if not checks.is_traced(count) and not checks.is_traced(other) and int(other) != int(count):
            raise ValueError(
                f"The state's {first} is {count}, but its {slot} is {other}, and `tx` does not "
                f"keep them apart. {_REMEDY}"
            )
    return count


def unpacked(state: Any, params: Tree) -> Slots:
    """The slots, with each packed array twice in a row: as `mu` and as `nu`."""
    found = []
    for slot, x in slots(state, params):
        if slot.kind is PackedAdamState:
            slot = slot._replace(kind=optax.ScaleByAdamState)
        fields = ("mu", "nu") if slot[:2] == (optax.ScaleByAdamState, "moments") else (slot.field,)
        found += [(slot._replace(field=field), x) for field in fields]
    return found


def is_packed(slot: Slot, x: Any) -> bool:
    return slot.kind is optax.ScaleByAdamState and dtype_of(x) == np.uint16


def _family(slot: Slot, x: Any) -> Any:
    if is_packed(slot, x):
        return False
    return jnp.issubdtype(dtype_of(x), jnp.complexfloating) if is_trainable(x) else str(dtype_of(x))
