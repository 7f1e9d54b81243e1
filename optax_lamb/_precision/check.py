"""Judging by its numbers whether a stack of transforms loses steps."""

import itertools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_lamb._engine.callers import WRAP_THE_CHAIN
from optax_lamb._math.array_types import dtype_of, is_half
from optax_lamb._math.rounding import wide_dtype
from optax_lamb._precision.moves import TOLERANCE, SmallMoves
from optax_lamb._precision.rehearsal import Rehearsal, Stack
from optax_lamb._precision.stand_ins import StandIns, choose
from optax_lamb._state.entries import Entry, describe
from optax_lamb._state.roles import Role
from optax_lamb._state.weights import half_weights
from optax_lamb._tree import Params, Tree

_ROUNDS, _STEPS = 16, 64  # Each round starts from new weights, so that no rate blows them up.
_IDLE_STEPS = 1024  # The length of a round without gradients.
_LATER_STEPS = [2**power for power in range(11, 23)]  # What the counters are set to.
# The magnitudes of the stand-ins, as powers of two. At any usual rate, some steps are then small.
_WEIGHTS, _GRADS = (-14, 1), (-12, 0)
_REMEDY = f"""{WRAP_THE_CHAIN}
    tx = optax_lamb.with_loss_scaling(tx)  # For float16 only, and outermost.

Any storage but None will do."""


def check_precision(tx: optax.GradientTransformation, params: Tree, **extra_args: object) -> None:
    """Raises a `ValueError` if the optimizer `tx` would lose steps of half-precision leaves.

    It trains small stand-ins with the names, dtypes and ranks of `params`, once in those dtypes and
    once in float32, and compares the moves: for the first 1,000 steps, then with the counters set
    to steps up to four million, and then without gradients. Where `tx` treats a leaf by its size,
    the stand-in grows to match, up to a million elements. It warns of a leaf that it could not
    judge, and if it saw no step at all. It cannot rehearse a transform that calls your model, as a
    line search does.

    Args:
        tx: The whole optimizer, with every wrapper.
        params: The parameters or their shapes. Their values are never read.
        extra_args: Given to every `update`, such as `value=1.0` for `reduce_on_plateau`.

    >>> params = {"w": jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16)}
    >>> optax_lamb.check_precision(optax.lamb(1e-3), params)  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    ValueError: Leaf 'w' loses steps in bfloat16...
    """
    if not hasattr(tx, "init"):
        raise TypeError(f"`tx` must be an optimizer; got a {type(tx).__name__}. Pass `tx, params`.")
    tree = Params(params, allow_quantized=True)
    tree.refuse_quantized(_quantized_with_state(tx, tree))
    real = {k: jax.ShapeDtypeStruct(np.shape(x), dtype_of(x)) for k, x in tree.floats.items()}
    half = {name for name, x in real.items() if is_half(x) and x.size}
    if not half:
        return
    stack = Stack(tx, tree, extra_args)
    stand_ins = choose(real, stack.fingerprints(real), stack.fingerprints)
    if unjudged := half - set(stand_ins.judged):
        more = f" or {len(unjudged) - 1} more" if len(unjudged) > 1 else ""
        warnings.warn(
            f"`check_precision` could not judge leaf '{min(unjudged)}'{more}: `tx` depends on its "
            "shape, which is too large to rehearse. Check the same stack on a smaller model.",
            stacklevel=2,
        )
    if not stand_ins.judged:
        return
    trial = _Trial(stack, stand_ins)
    trial.check_layout_of_state()

    trial.restart(with_gradients=True)
    # A scalar, or a short leaf that must keep its shape, gives less evidence per round.
    is_scant = any(is_half(x) and x.size < 64 for x in stand_ins.shapes.values())
    trial.judge_moves("", rounds=4 * _ROUNDS if is_scant else _ROUNDS)
    trial.judge_buffers()
    for step in _LATER_STEPS:  # Each is judged alone, or their errors could cancel.
        trial.skip_to(step)
        trial.judge_moves(f" at step {step:,}")

    # Steps that follow the gradients would hide a small one that does not, such as a decay.
    trial.restart(with_gradients=False)
    trial.judge_moves(" while gradients are zero", rounds=4, steps=_IDLE_STEPS)
    if not trial.has_moved:
        warnings.warn(
            "`check_precision` saw no step at all, so it has checked nothing. Check the stack "
            "without the transform that holds its steps back.",
            stacklevel=2,
        )


class _Trial:
    """Takes a run in the user's dtypes and one in float32 through the same rounds."""

    def __init__(self, stack: Stack, stand_ins: StandIns) -> None:
        self._stand_ins, self._seeds, self.has_moved = stand_ins, itertools.count(2), False
        self._dtypes = {name: x.dtype for name, x in stand_ins.shapes.items() if is_half(x)}
        self._weights, grads = stand_ins.draw(0, *_WEIGHTS), stand_ins.draw(1, *_GRADS)
        wide = {name: x.astype(wide_dtype(x.dtype)) for name, x in self._weights.items()}
        self._half_run = Rehearsal(stack, stand_ins, self._weights, grads)
        self._full_run = Rehearsal(stack, stand_ins, wide, grads)

    def check_layout_of_state(self) -> None:
        """Raises for the faults that show before any step."""
        params, state = self._half_run.run
        try:
            half_weights(state, params)
        except ValueError:
            raise ValueError(
                "A wrapper such as `optax.lookahead` or `optax.flatten` gives the optimizer other "
                f"parameters than yours, so yours have no masters. {_REMEDY}"
            ) from None
        # A copy that has 16 bits even in the float32 run would lose the same steps in both.
        for entry in _entries_of(self._full_run):
            if entry.role is Role.COPY and is_half(entry.value):
                raise ValueError(
                    f"The state's {entry} is a copy of the weights in {entry.value.dtype}, and "
                    "loses steps. Leave out the option that sets its dtype, such as `state_dtype`, "
                    "and put the whole optimizer inside `with_master_weights`."
                )

    def restart(self, with_gradients: bool) -> None:
        self._half_run.restart(with_gradients)
        self._full_run.restart(with_gradients)

    def skip_to(self, step: int) -> None:
        self._half_run.skip_to(step)
        self._full_run.skip_to(step)

    def judge_moves(self, when: str, rounds: int = 1, steps: int = _STEPS) -> None:
        """Raises if steps are lost in the next rounds. `when` describes them for the message."""
        moves = {name: SmallMoves(dtype) for name, dtype in self._dtypes.items()}
        for _ in range(rounds):
            self._play_round(moves, steps)
        faults, name_for = {name: x.fault() for name, x in moves.items()}, self._stand_ins.name_for
        if losing := [name for name in self._stand_ins.judged if faults[name_for[name]]]:
            dtype, fault = self._dtypes[name_for[losing[0]]], faults[name_for[losing[0]]]
            more = f" In all, {len(losing)} leaves do." if len(losing) > 1 else ""
            raise ValueError(
                f"Leaf '{losing[0]}' loses steps in {dtype}{when}: {fault}.{more} {_REMEDY}"
            )

    def judge_buffers(self) -> None:
        """Raises if an array that took on the parameters' dtype has stalled, as an average can."""
        full = {x.place: x.value for x in _entries_of(self._full_run)}
        for entry in _entries_of(self._half_run):
            found, wanted = entry.value, full.get(entry.place, entry.value)
            if is_half(found) and found.size > 1 and not is_half(wanted):
                error = np.linalg.norm(np.asarray(found, np.float32) - np.asarray(wanted))
                if error > TOLERANCE * np.linalg.norm(wanted):
                    raise ValueError(f"The state's {entry} has 16 bits, and loses steps. {_REMEDY}")

    def _play_round(self, moves: dict[str, SmallMoves], steps: int) -> None:
        starts, self._weights = self._weights, self._stand_ins.draw(next(self._seeds), *_WEIGHTS)
        params, masters = self._half_run.go_on(starts, steps)
        _, wanted = self._full_run.go_on(starts, steps)
        self.has_moved |= any((x != starts[name]).any() for name, x in wanted.items())
        for name, dtype in self._dtypes.items():
            start = starts[name].astype(np.float32)
            # If a later transform freezes a weight, its residual still changes, but to no effect.
            # So where the float32 run stays, it is the parameter that is judged.
            found = np.where(wanted[name] == start, params[name], masters[name])
            moves[name].add(start, found, wanted[name])
            if start.ndim == 0 and 0 < (moved := abs(wanted[name] - start)) < 1:
                # A single element gives the most evidence if its steps are only just lost. So it
                # starts the next round at a size where this round's move spans a few gaps.
                self._weights[name] = np.asarray(moved / 4 / float(jnp.finfo(dtype).eps), dtype)


def _entries_of(rehearsal: Rehearsal) -> list[Entry]:
    params, state = rehearsal.run
    return describe(state, params)


def _quantized_with_state(tx: optax.GradientTransformation, tree: Params) -> list[str]:
    """The quantized leaves that `tx` keeps a buffer for, and so does not freeze."""
    if not tree.quantized:
        return []
    params = tree.unflatten(tree.floats | tree.quantized)
    kept = {entry.path for entry in describe(jax.eval_shape(tx.init, params), params) if entry.path}
    return [name for name in tree.quantized if tree.paths[name] in kept]
