"""Which array of one optimizer's state belongs in which place of another's.

Whatever the old optimizer had learned gets a place, and whatever the new one needs gets an array.
Otherwise an error names it.
"""

import collections
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

from optax_lamb._optim.adam import PackedAdamState
from optax_lamb._optim.master import MasterWeightsState
from optax_lamb._optim.roles import Role, can_join_late, role_of
from optax_lamb._optim.sgd import MomentumSgdState
from optax_lamb._optim.states import Slot, is_optax, slots
from optax_lamb._optim.trust import TrustRatioState
from optax_lamb._tree import Tree, checks, dtype_of
from optax_lamb._tree.leaf import is_trainable
from optax_lamb._tree.paths import Path

REMEDY = "Give `tx` the same parts and leaves as the old optimizer, or start afresh with `init`."
Slots = list[tuple[Slot, Any]]
Pairs = dict[int, int]  # For a position among the new slots, one among the old.


def match(old: Slots, new: Slots, leaves: set[Path]) -> Pairs:
    """Pairs everything but the residuals. `leaves` has the paths of the parameters."""
    pairs = _pair_by_name(old, new)
    used = set(pairs.values())
    carried_parts = {new[at][0].part for at in pairs}
    for i, (slot, _) in enumerate(old):
        if i not in used and role_of(slot) in (Role.LEARNED, Role.COPY, Role.SETTING):
            raise ValueError(f"`tx` has no place for the state's {slot}. {REMEDY}")
    for at, (slot, like) in enumerate(new):
        if at in pairs and not _fits(slot, x := old[pairs[at]][1], like):
            if role_of(slot) is not Role.LOG:
                raise ValueError(
                    f"The state's {slot} is {dtype_of(x)}{list(np.shape(x))}, but `tx` keeps "
                    f"{like.dtype}{list(like.shape)}. {REMEDY}"
                )
            del pairs[at]
    _pair_counts(old, new, pairs)
    for at, (slot, like) in enumerate(new):
        if at not in pairs and role_of(slot) in (Role.LEARNED, Role.COPY):
            # A wrapper may start afresh as a whole, and so may a part that keeps only numbers.
            is_moment = not can_join_late(slot.kind) and _is_buffer(slot, like, leaves)
            if is_moment or slot.part in carried_parts:
                raise ValueError(f"The state lacks {slot}, which `tx` needs. {REMEDY}")
    return pairs


def _pair_by_name(old: Slots, new: Slots) -> Pairs:
    """By class, field and leaf: in order within the same groups, and then across groups."""
    left = {i: slot for i, (slot, _) in enumerate(old) if not _is_remade(slot)}
    pairs: Pairs = {}
    for across_groups in (False, True):
        queues: dict[Any, list[int]] = collections.defaultdict(list)
        for i, slot in left.items():
            if not (across_groups and role_of(slot) is Role.COUNT):
                queues[slot.name, across_groups or slot.groups].append(i)
        for at, (slot, _) in enumerate(new):
            queue = queues[slot.name, across_groups or slot.groups]
            if at not in pairs and queue and (not across_groups or len(queue) == 1):
                pairs[at] = queue.pop(0)
                del left[pairs[at]]
    return pairs


def _is_remade(slot: Slot) -> bool:
    """Residuals are made from the masters, and the flat log of ratios from its entries."""
    is_flat_log = slot.kind is TrustRatioState and slot.field != "layer_ratios"
    return role_of(slot) is Role.RESIDUAL or is_flat_log


def _pair_counts(old: Slots, new: Slots, pairs: Pairs) -> None:
    """Optax counts steps once for the moments and once for each schedule, and we do once for all.

    So a new count is that of the old parts whose arrays its own part takes, or else the run's.
    """
    counts = [i for i, (slot, _) in enumerate(old) if _is_step_count(slot)]
    givers, young_parts = collections.defaultdict(set), set()
    for at, (slot, like) in enumerate(new):
        if at in pairs:
            givers[slot.part].add(old[pairs[at]][0].part)
        elif role_of(slot) is Role.LEARNED and is_trainable(like):
            young_parts.add(slot.part)  # A new average, whose count must be its own age.
    for at, (slot, _) in enumerate(new):
        if role_of(slot) is not Role.COUNT or slot.part in young_parts:
            continue
        found = [i for i in counts if old[i][0].part in givers[slot.part]]
        if found := found or _counts_of_run(old, slot.groups):
            if _is_step_count(slot):
                _require_equal(old, found)
            pairs.setdefault(at, found[0])

    kept = [i for at, i in pairs.items() if _is_step_count(new[at][0])]
    for i in counts:
        if kept and all(_differ(old[i][1], old[other][1]) for other in kept):
            _require_equal(old, [kept[0], i])


def _is_step_count(slot: Slot) -> bool:
    """The masters' count only seeds the noise, so it need not agree with the others."""
    return role_of(slot) is Role.COUNT and slot.kind is not MasterWeightsState


def _counts_of_run(old: Slots, groups: Path) -> list[int]:
    """The arrays that tell best how many steps the optimizer of these groups has taken."""
    ranked = collections.defaultdict(list)
    for i, (slot, _) in enumerate(old):
        if _is_step_count(slot):
            rank = 0 if is_optax(slot.kind) or slot.kind is MomentumSgdState else 1
        elif (slot.kind, slot.field) == (optax.MultiStepsState, "gradient_step"):
            rank = 2
        elif role_of(slot) is Role.COUNT:
            rank = 3
        else:
            continue
        ranked[slot.groups != groups, rank].append(i)
    return ranked[min(ranked)] if ranked else []


def _require_equal(old: Slots, counts: list[int]) -> None:
    (first, count), *others = (old[i] for i in counts)
    for slot, other in others:
        if _differ(count, other):
            raise ValueError(
                f"The state's {first} is {count}, but its {slot} is {other}, and `tx` does not "
                f"keep them apart. {REMEDY}"
            )


def _differ(count: Any, other: Any) -> bool:
    is_known = not checks.is_traced(count) and not checks.is_traced(other)
    return is_known and not np.array_equal(count, other)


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


def _is_buffer(slot: Slot, x: Any, leaves: set[Path]) -> bool:
    """Whether it holds floats for the elements of a parameter, as a moment does."""
    return (is_trainable(x) or is_packed(slot, x)) and bool(np.ndim(x) or slot.path in leaves)


def _fits(slot: Slot, x: Any, like: Any) -> bool:
    return (np.shape(x), _family(slot, x)) == (like.shape, _family(slot, like))


def _family(slot: Slot, x: Any) -> str:
    """Arrays convert within a family."""
    if not is_trainable(x) and not is_packed(slot, x):
        return str(dtype_of(x))
    return "complex" if jnp.issubdtype(dtype_of(x), jnp.complexfloating) else "real"
