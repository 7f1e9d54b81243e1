"""Which array of one optimizer's state belongs in which place of another's.

Whatever the old optimizer had learned gets a place, and whatever the new one needs gets an array.
Otherwise an error names it.
"""

import collections
from collections.abc import Hashable

import numpy as np
from jax import Array

from optax_lamb._base.arrays import dtype_or_none, is_complex, is_traced, is_trainable
from optax_lamb._base.trees import Path
from optax_lamb._format import MomentumSgdState, TrustRatioState
from optax_lamb._state import optax_names
from optax_lamb._state.entries import Entry, Role, can_join_late, is_optax

WRONG_TX = (
    "Give `tx` the same transforms and leaves as the old optimizer, or start afresh with `init`."
)
Pairs = dict[int, int]  # For the index of a new entry, the index of the old one that fills it.
_COUNTS = (Role.COUNT, Role.SEED)


def match(old: list[Entry], new: list[Entry], param_paths: set[Path]) -> Pairs:
    """Pairs everything but the residuals and the flat log of ratios, which are made anew."""
    pairs = _pair_by_name(old, new)
    _refuse_leftovers(old, pairs)
    continued_substates = {new[at].substate for at in pairs}
    pairs = {at: i for at, i in pairs.items() if _can_convert(old[i], new[at])}
    pairs = _counts_for_new_substates(old, new, pairs) | pairs
    _refuse_lost_counts(old, new, pairs)
    for at, entry in enumerate(new):
        if at not in pairs and entry.role in (Role.LEARNED, Role.COPY):
            # A sub-state may start afresh only as a whole, and only if it keeps no more than a few
            # numbers or is a wrapper that can join late.
            is_moment = not can_join_late(entry.kind) and _is_per_element(entry, param_paths)
            if is_moment or entry.substate in continued_substates:
                raise ValueError(f"The state lacks {entry}, which `tx` needs. {WRONG_TX}")
    return pairs


def _pair_by_name(old: list[Entry], new: list[Entry]) -> Pairs:
    """Pairs entries with the same class, field and leaf.

    Within a group, those with equal names are taken in order. An entry that is left may then come
    from another group, if it is the only candidate and no count.
    """
    unpaired = {i: entry for i, entry in enumerate(old) if not _is_made_anew(entry)}
    pairs: Pairs = {}
    for across_groups in (False, True):
        candidates: dict[Hashable, list[int]] = collections.defaultdict(list)
        for i, entry in unpaired.items():
            if not (across_groups and entry.role in _COUNTS):
                candidates[entry.name, None if across_groups else entry.groups].append(i)
        for at, entry in enumerate(new):
            found = candidates[entry.name, None if across_groups else entry.groups]
            if at not in pairs and found and (not across_groups or len(found) == 1):
                pairs[at] = found.pop(0)
                del unpaired[pairs[at]]
    return pairs


def _is_made_anew(entry: Entry) -> bool:
    """Residuals are made from the masters, and the flat log of ratios from each leaf's ratio."""
    is_flat_log = entry.kind is TrustRatioState and entry.field != "layer_ratios"
    return entry.role is Role.RESIDUAL or is_flat_log


def _refuse_leftovers(old: list[Entry], pairs: Pairs) -> None:
    used = set(pairs.values())
    for i, entry in enumerate(old):
        if i not in used and entry.role in (Role.LEARNED, Role.COPY, Role.SETTING):
            raise ValueError(f"`tx` has no place for the state's {entry}. {WRONG_TX}")


def _can_convert(old: Entry, new: Entry) -> bool:
    """False for a log whose shape or kind of number has changed. Any other such array raises."""
    x, like = old.value, new.value
    if (np.shape(x), _kind_of_number(old)) == (like.shape, _kind_of_number(new)):
        return True
    if new.role is Role.LOG:
        return False
    raise ValueError(
        f"The state's {new} is {dtype_or_none(x)}{list(np.shape(x))}, but `tx` keeps "
        f"{like.dtype}{list(like.shape)}. {WRONG_TX}"
    )


def _kind_of_number(entry: Entry) -> str:
    """Floats convert between any widths and codecs. Other arrays must keep their dtype."""
    if not _holds_floats(entry):
        return str(dtype_or_none(entry.value))
    return "complex" if is_complex(entry.value) else "real"


def _holds_floats(entry: Entry) -> bool:
    return is_trainable(entry.value) or entry.codec is not None


def _is_per_element(entry: Entry, param_paths: set[Path]) -> bool:
    """Whether it holds floats for the elements of a parameter, as a moment does."""
    return _holds_floats(entry) and (np.ndim(entry.value) > 0 or entry.path in param_paths)


def _counts_for_new_substates(old: list[Entry], new: list[Entry], pairs: Pairs) -> Pairs:
    """An old count for each new one, whatever their names.

    Optax counts steps once for the moments and once for each schedule, and we count once for all.
    So a new sub-state takes the count of the old sub-states that its arrays come from, or else the
    run's.
    """
    source_substates, new_averages = collections.defaultdict(set), set()
    for at, entry in enumerate(new):
        if at in pairs:
            source_substates[entry.substate].add(old[pairs[at]].substate)
        elif entry.role is Role.LEARNED and is_trainable(entry.value):
            # The count of a new average corrects its bias, so it must start at 0 with the average.
            new_averages.add(entry.substate)
    old_counts = [i for i, entry in enumerate(old) if entry.role is Role.COUNT]
    found: Pairs = {}
    for at, entry in enumerate(new):
        if entry.role in _COUNTS and entry.substate not in new_averages:
            counts = [i for i in old_counts if old[i].substate in source_substates[entry.substate]]
            if counts := counts or _best_counts_of_run(old, entry.groups):
                if entry.role is Role.COUNT:
                    _require_equal([old[i] for i in counts])
                found[at] = counts[0]
    return found


def _best_counts_of_run(old: list[Entry], groups: Path) -> list[int]:
    """The arrays that tell most reliably how many steps the optimizer of these groups has taken."""
    by_doubt = collections.defaultdict(list)
    for i, entry in enumerate(old):
        if entry.role is Role.COUNT:  # In a class that we do not know, it may count something else.
            doubt = 0 if is_optax(entry.kind) or entry.kind is MomentumSgdState else 1
        elif entry.optax_field == optax_names.ACCUMULATED_STEPS:
            doubt = 2
        elif entry.role is Role.SEED:  # Outside an accumulator, it counts the micro-steps.
            doubt = 3
        else:
            continue
        by_doubt[entry.groups != groups, doubt].append(i)
    return by_doubt[min(by_doubt)] if by_doubt else []


def _refuse_lost_counts(old: list[Entry], new: list[Entry], pairs: Pairs) -> None:
    """An old count needs no place of its own, as long as one that goes on has the same value."""
    kept = [old[i] for at, i in pairs.items() if new[at].role is Role.COUNT]
    for entry in old:
        if entry.role is Role.COUNT and kept and all(_differ(entry.value, x.value) for x in kept):
            _require_equal([kept[0], entry])


def _require_equal(counts: list[Entry]) -> None:
    first, *others = counts
    for other in others:
        if _differ(first.value, other.value):
            raise ValueError(
                f"The state's {first} is {first.value}, but its {other} is {other.value}, and `tx` "
                f"does not keep them apart. {WRONG_TX}"
            )


def _differ(count: Array, other: Array) -> bool:
    """False if we cannot know, under `jit`."""
    return not is_traced(count) and not is_traced(other) and not np.array_equal(count, other)
