"""Judging by its numbers whether a stack of transforms loses steps."""

import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_lamb._math.rounding import wide_dtype
from optax_lamb._optim.rehearsal import Rehearsal, stand_ins
from optax_lamb._optim.roles import Role, role_of
from optax_lamb._optim.states import slots
from optax_lamb._optim.weights import half_leaves
from optax_lamb._tree import Params, Tree, dtype_of, is_half

_ROUNDS, _STEPS = 16, 64  # Each round starts from new weights, so that no rate blows them up.
_IDLE_STEPS = 1024  # The length of a round without gradients.
_LATER_STEPS = [2**power for power in range(11, 23)]  # What the counters are set to.
_WEIGHTS, _GRADS = (-14, 1), (-12, 0)  # Powers of two. At any usual rate, some steps are small.
_SMALL = 16  # A move over fewer gaps between 16-bit values than this is judged.
_BIAS = 0.05  # The share of their length by which such moves may be off.
_SIGMAS = 5.5  # Unbiased rounding strays further than this once in millions of trials.
_REMEDY = """Wrap the whole chain, with any storage but None:

    tx = optax_lamb.with_master_weights(optax.chain(...))  # Every transform goes inside.
    tx = optax_lamb.with_loss_scaling(tx)  # For float16 only, and outermost."""


def check_precision(tx: Any, params: Tree, **extra_args: Any) -> None:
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
    half = {name: dtype_of(x) for name, x in tree.floats.items() if is_half(x)}
    if not half:
        return
    weights, grads = stand_ins(tree, 0, *_WEIGHTS), stand_ins(tree, 1, *_GRADS)
    wide = {name: x.astype(wide_dtype(x.dtype)) for name, x in weights.items()}
    runs = [Rehearsal(tx, tree, x, grads, extra_args) for x in (weights, wide)]
    try:
        half_leaves(runs[0].state, runs[0].params)
    except ValueError:
        raise ValueError(
            "A wrapper such as `optax.lookahead` or `optax.flatten` gives the optimizer other "
            f"parameters than yours, so yours have no masters. {_REMEDY}"
        ) from None

    for slot, x in slots(runs[1].state, runs[1].params):
        if role_of(slot) is Role.COPY and is_half(x):
            raise ValueError(
                f"The state's {slot} is a copy of the weights in {x.dtype}, and loses steps. Leave "
                "out the option that sets its dtype, such as `state_dtype`, and put the whole "
                "optimizer inside `with_master_weights`."
            )

    trial = _Trial(runs, tree, half)
    trial.restart(with_gradients=True)
    has_scalars = not all(weights[name].ndim for name in half)  # One element needs more rounds.
    trial.judge("", rounds=4 * _ROUNDS if has_scalars else _ROUNDS)
    if stalled := next(_stalled_buffers(*runs), None):
        raise ValueError(f"The state's {stalled} has 16 bits, and loses steps. {_REMEDY}")
    for step in _LATER_STEPS:  # Each is judged alone, or their errors could cancel.
        trial.skip_to(step)
        trial.judge(f" at step {step:,}")

    # Steps that follow the gradients would hide a small one that does not, such as a decay.
    trial.restart(with_gradients=False)
    trial.judge(" while gradients are zero", rounds=4, steps=_IDLE_STEPS)
    if not trial.has_moved:
        warnings.warn(
            "`check_precision` saw no step at all, so it has checked nothing. Check the stack "
            "without the transform that holds its steps back.",
            stacklevel=2,
        )


class _Trial:
    """Takes the run in the user's dtypes and the one in float32 through the same rounds."""

    def __init__(self, runs: list[Rehearsal], tree: Params, half: dict[str, np.dtype]) -> None:
        self._runs, self._tree, self._half = runs, tree, half
        self._seeds, self.has_moved = itertools.count(2), False
        self._weights = stand_ins(tree, 0, *_WEIGHTS)

    def restart(self, with_gradients: bool) -> None:
        for run in self._runs:
            run.restart(with_gradients)

    def skip_to(self, step: int) -> None:
        for run in self._runs:
            run.skip_to(step)

    def judge(self, when: str, rounds: int = 1, steps: int = _STEPS) -> None:
        """Raises if steps are lost in the next rounds. `when` describes them for the message."""
        moves = {name: _Moves(dtype) for name, dtype in self._half.items()}
        for _ in range(rounds):
            self._round(moves, steps)
        if faults := [(name, fault) for name, x in moves.items() if (fault := x.fault())]:
            name, fault = faults[0]
            more = f" In all, {len(faults)} leaves do." * (len(faults) > 1)
            raise ValueError(
                f"Leaf '{name}' loses steps in {self._half[name]}{when}: {fault}.{more} {_REMEDY}"
            )

    def _round(self, moves: dict[str, "_Moves"], steps: int) -> None:
        (rounded, masters), (_, wanted) = (run.go_on(self._weights, steps) for run in self._runs)
        starts, self._weights = self._weights, stand_ins(self._tree, next(self._seeds), *_WEIGHTS)
        self.has_moved |= any((x != starts[name]).any() for name, x in wanted.items())
        for name, dtype in self._half.items():
            start = starts[name].astype(np.float32)
            # A later transform may freeze a weight. Its residual then stirs, but to no effect.
            found: Any = np.where(wanted[name] == start, rounded[name], masters[name])
            moved = moves[name].add(start, found, wanted[name])
            if not moved.ndim and 0 < moved < 1:  # One element tells enough only if it just stalls.
                self._weights[name] = np.asarray(moved / 4 / float(jnp.finfo(dtype).eps), dtype)


def _quantized_with_state(tx: Any, tree: Params) -> list[str]:
    """The quantized leaves that `tx` keeps a buffer for, and so does not freeze."""
    if not tree.quantized:
        return []
    shapes = tree.unflatten(tree.floats | tree.quantized)
    kept = {slot.path for slot, _ in slots(jax.eval_shape(tx.init, shapes), shapes) if slot.path}
    return [name for name in tree.quantized if tree.paths[name] in kept]


class _Moves:
    """The small moves of a leaf, and their errors, in gaps between its 16-bit values.

    Moves under half a gap are summed apart, or others that round up could hide their loss.
    """

    def __init__(self, dtype: Any) -> None:
        self._info = jnp.finfo(dtype)
        self._sums = np.zeros((2, 3))  # For each band: length, bias and variance.

    def add(self, start: np.ndarray, found: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        """Returns how far each element moved in float32."""
        moved = abs(wanted - start)
        if abs(wanted).max() < float(self._info.max) / 16:  # Or overflow is no fault of the stack.
            gap = np.ldexp(float(self._info.eps), np.frexp(start)[1] - 1)
            forward = np.sign(np.where(moved == 0, found, wanted) - start)  # A stray move is bias.
            # A few wild errors would pass for noise, and hide the bias of the rest.
            length, error = moved / gap, np.clip(forward * (found - wanted) / gap, -_SMALL, _SMALL)
            terms = np.stack([length, error, error**2])
            for i, band in enumerate([length < 0.5, (length >= 0.5) & (length < _SMALL)]):
                self._sums[i] += terms[:, band].reshape(3, -1).sum(axis=1)
        return moved

    def fault(self) -> str | None:
        for band, (length, bias, variance) in enumerate(self._sums):
            # Under half a gap, unbiased rounding makes rare jumps, and may have made none so far.
            variance = max(variance, length if band == 0 else 0, 1)
            if np.isnan(bias):
                return "it turns NaN"
            if abs(bias) > max(_BIAS * length, _SIGMAS * variance**0.5):
                share = f"{abs(bias) / length:.0%}" if abs(bias) < 2 * length else "far"
                return f"small moves end {share} off those in float32"
        return None


def _stalled_buffers(half: Rehearsal, full: Rehearsal) -> Iterator[str]:
    """Arrays of the state that took on the parameters' dtype, such as an average of the weights."""
    wide = dict(slots(full.state, full.params))
    for slot, x in slots(half.state, half.params):
        if is_half(x) and x.size > 1 and not is_half(y := wide.get(slot, x)):
            found, wanted = np.asarray(x, np.float32), np.asarray(y)
            if np.linalg.norm(found - wanted) > _BIAS * np.linalg.norm(wanted):
                yield str(slot)
