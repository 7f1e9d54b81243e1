"""Judging by its numbers whether a stack of transforms loses steps."""

import itertools
import warnings
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_lamb._check.moves import TOLERANCE, SmallMoves
from optax_lamb._check.rehearsal import Rehearsal, stand_ins
from optax_lamb._engine.callers import WRAP_THE_CHAIN
from optax_lamb._math.rounding import wide_dtype
from optax_lamb._state.entries import describe
from optax_lamb._state.masters import half_weights
from optax_lamb._state.roles import Role
from optax_lamb._tree import Params, Tree, dtype_of, is_half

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
    to steps up to four million, and then without gradients. It warns if it saw no step at all. It
    cannot rehearse a transform that calls your model, as a line search does.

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
    half = [x for x in tree.floats.values() if is_half(x)]
    if not half:
        return
    trial = _Trial(tx, tree, extra_args)
    trial.check_layout_of_state()

    trial.restart(with_gradients=True)
    has_scalars = not all(map(np.ndim, half))  # A single element gives less evidence per round.
    trial.judge_moves("", rounds=4 * _ROUNDS if has_scalars else _ROUNDS)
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

    def __init__(
        self, tx: optax.GradientTransformation, tree: Params, extra_args: Mapping[str, object]
    ) -> None:
        self._tree, self._seeds, self.has_moved = tree, itertools.count(2), False
        self._dtypes = {name: dtype_of(x) for name, x in tree.floats.items() if is_half(x)}
        self._weights, grads = stand_ins(tree, 0, *_WEIGHTS), stand_ins(tree, 1, *_GRADS)
        wide = {name: x.astype(wide_dtype(x.dtype)) for name, x in self._weights.items()}
        self._half_run = Rehearsal(tx, tree, self._weights, grads, extra_args)
        self._full_run = Rehearsal(tx, tree, wide, grads, extra_args)

    def check_layout_of_state(self) -> None:
        """Raises for the faults that show before any step."""
        try:
            half_weights(self._half_run.state, self._half_run.params)
        except ValueError:
            raise ValueError(
                "A wrapper such as `optax.lookahead` or `optax.flatten` gives the optimizer other "
                f"parameters than yours, so yours have no masters. {_REMEDY}"
            ) from None
        # A copy that has 16 bits even in the float32 run would lose the same steps in both.
        for entry in describe(self._full_run.state, self._full_run.params):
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
        if faults := [(name, fault) for name, x in moves.items() if (fault := x.fault())]:
            name, fault = faults[0]
            more = f" In all, {len(faults)} leaves do." if len(faults) > 1 else ""
            raise ValueError(
                f"Leaf '{name}' loses steps in {self._dtypes[name]}{when}: {fault}.{more} {_REMEDY}"
            )

    def judge_buffers(self) -> None:
        """Raises if an array that took on the parameters' dtype has stalled, as an average can."""
        full = {x.place: x.value for x in describe(self._full_run.state, self._full_run.params)}
        for entry in describe(self._half_run.state, self._half_run.params):
            found, wanted = entry.value, full.get(entry.place, entry.value)
            if is_half(found) and found.size > 1 and not is_half(wanted):
                error = np.linalg.norm(np.asarray(found, np.float32) - np.asarray(wanted))
                if error > TOLERANCE * np.linalg.norm(wanted):
                    raise ValueError(f"The state's {entry} has 16 bits, and loses steps. {_REMEDY}")

    def _play_round(self, moves: dict[str, SmallMoves], steps: int) -> None:
        starts, self._weights = self._weights, stand_ins(self._tree, next(self._seeds), *_WEIGHTS)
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


def _quantized_with_state(tx: optax.GradientTransformation, tree: Params) -> list[str]:
    """The quantized leaves that `tx` keeps a buffer for, and so does not freeze."""
    if not tree.quantized:
        return []
    params = tree.unflatten(tree.floats | tree.quantized)
    kept = {entry.path for entry in describe(jax.eval_shape(tx.init, params), params) if entry.path}
    return [name for name in tree.quantized if tree.paths[name] in kept]
