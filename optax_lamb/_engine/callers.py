"""Refuses the Optax transforms around ours that would give a wrong result.

The update of a 16-bit leaf is mostly zero, and now and then a whole gap, while the true step has
already gone into the master. So a transform that scales or averages such updates cannot be right.

Optax tells a transform nothing of its surroundings. They show only on the call stack, so this file
reads Optax's frames and the names of their local variables, while a step is traced. If a release of
Optax renames those, the step runs unchecked, and `test_refusals.py` fails.
"""

import inspect
import traceback
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import numpy as np

from optax_lamb._engine import followers
from optax_lamb._math.array_types import dtype_of, is_half
from optax_lamb._tree import Params, Path
from optax_lamb._tree.paths import name_of

WRAP_THE_CHAIN = """Wrap the whole chain:

    tx = optax_lamb.with_master_weights(optax.chain(...))  # Every transform goes inside."""
SCALE_OUTSIDE = (
    "`with_loss_scaling` is inside `optax.MultiSteps`, whose accumulator never recovers from an "
    "overflow. Use `with_loss_scaling(optax.MultiSteps(...))`."
)
# These wrappers work out updates of their own from those of the optimizer inside them.
_LOSING_WRAPPERS = ("lookahead", "mechanize", "schedule_free")
_Locals = Mapping[str, Any]


def refuse_lost_steps(tree: Params) -> None:
    """Raises if a transform around the caller would lose its steps of half-precision leaves."""
    if not (half := _half_leaves(tree)):
        return
    is_flattened = False
    for caller, variables in _optax_callers():
        is_flattened |= caller == "flatten"
        if caller in _LOSING_WRAPPERS:
            _refuse(half, min(half), f"`{caller}` sees only rounded updates")
        if caller in ("chain", "named_chain"):
            params, extra_args = variables.get("params"), variables.get("extra_args", {})
            if is_flattened:  # Our one leaf stands for all of these.
                half = _half_leaves(Params(params, allow_quantized=True))
            for name, update, state in _still_to_come(caller, variables):
                if changed := followers.changed_by(update, state, params, extra_args) & set(half):
                    reason = f"transform {name} in `optax.{caller}` changes its rounded updates"
                    _refuse(half, min(changed), reason)


def refuse_hidden_leaves(tree: Params) -> None:
    """For `init`. `optax.flatten` turns a model of mixed dtypes into one float32 leaf."""
    for caller, variables in _optax_callers():
        if caller == "flatten":
            hidden = _half_leaves(Params(variables.get("params"), allow_quantized=True))
            if hidden and not _half_leaves(tree):
                _refuse(hidden, min(hidden), "`optax.flatten` joins it with leaves of other dtypes")


def refuse_accumulator() -> None:
    """For `with_loss_scaling`."""
    if any(caller == "MultiSteps" for caller, _ in _optax_callers()):
        raise ValueError(SCALE_OUTSIDE)


def warn_of_missing_masters(transform: str, tree: Params) -> None:
    """For the `init` of a transform whose own result is right, but which keeps no masters."""
    if half := [name for name, x in tree.floats.items() if is_half(x)]:
        warnings.warn(
            f"`{transform}` keeps no master for leaf '{half[0]}', whose small steps are lost "
            f"unless another transform keeps one. {WRAP_THE_CHAIN}",
            stacklevel=3,
        )


def _optax_callers() -> Iterator[tuple[str, _Locals]]:
    """The name and the variables of each Optax transform that is running, from the inside out."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        module, code = frame.f_globals.get("__name__", ""), frame.f_code
        if module == followers.__name__:  # This is no real step, but the trial of a follower.
            return
        if module.startswith("optax.") and code.co_name in ("init_fn", "update", "update_fn"):
            yield code.co_qualname.split(".")[0], frame.f_locals


def _still_to_come(chain: str, variables: _Locals) -> list[tuple[str, followers.Update, Any]]:
    """The name, the `update` and the state of each transform after the one that is running."""
    try:
        states, done = variables["state"], len(variables["new_state"])
        if chain == "named_chain":
            links = [(repr(name), tx.update, states[name]) for name, tx in variables["transforms"]]
        else:
            updates = variables["update_fns"]
            links = [(f"{i + 1} of {len(updates)}", x, states[i]) for i, x in enumerate(updates)]
    except KeyError:
        return []
    return links[done + 1 :]


def _half_leaves(tree: Params) -> dict[Path, np.dtype]:
    return {tree.paths[name]: dtype_of(x) for name, x in tree.floats.items() if is_half(x)}


def _refuse(half: dict[Path, np.dtype], path: Path, reason: str) -> NoReturn:
    raise ValueError(
        f"Leaf '{name_of(path)}' loses steps in {half[path]}, because {reason}. {WRAP_THE_CHAIN}"
    )
