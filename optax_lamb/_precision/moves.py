"""Judging whether a leaf's small moves in 16 bits are biased against those in float32."""

import jax.numpy as jnp
import numpy as np

TOLERANCE = 0.05  # The share of their length by which moves may be off.
_SMALL = 16  # A move is judged if it spans fewer gaps between 16-bit values than this.
_SIGMAS = 5.5  # Unbiased rounding strays further than this once in millions of trials.


class SmallMoves:
    """Sums the small moves of a leaf and their errors, all measured in gaps between 16-bit values.

    Moves under half a gap, which rounding to nearest loses, are one band, and the longer ones
    another. In a single sum, longer moves that round up could hide that loss.
    """

    def __init__(self, dtype: np.dtype) -> None:
        self._info = jnp.finfo(dtype)
        self._sums = np.zeros((2, 3))  # For each band: the lengths, the errors, and their squares.

    def add(self, start: np.ndarray, found: np.ndarray, wanted: np.ndarray) -> None:
        """Adds the moves from `start` to `found`, which in float32 ended at `wanted`."""
        if not abs(wanted).max(initial=0) < float(self._info.max) / 16:
            return  # The rate has blown the weights up, which is no fault of the stack.
        moved = abs(wanted - start)
        gap = np.ldexp(float(self._info.eps), np.frexp(start)[1] - 1)
        # An error is positive if it goes too far. So is any move of an element that should stay.
        forward = np.sign(np.where(moved == 0, found, wanted) - start)
        # It is clipped, because a few wild errors would pass for noise, and hide the others' bias.
        length, error = moved / gap, np.clip(forward * (found - wanted) / gap, -_SMALL, _SMALL)
        terms = np.stack([length, error, error**2])
        for i, band in enumerate([length < 0.5, (length >= 0.5) & (length < _SMALL)]):
            self._sums[i] += terms[:, band].reshape(3, -1).sum(axis=1)

    def fault(self) -> str | None:
        """What is wrong, if the errors add up to more than both tolerance and noise allow."""
        for band, (length, bias, variance) in enumerate(self._sums):
            # Under half a gap, unbiased rounding makes rare jumps of a whole gap, and may have made
            # none so far. Their expected variance is the sum of the lengths.
            variance = max(variance, length if band == 0 else 0, 1)
            if np.isnan(bias):
                return "it turns NaN"
            if abs(bias) > max(TOLERANCE * length, _SIGMAS * variance**0.5):
                share = f"{abs(bias) / length:.0%}" if abs(bias) < 2 * length else "far"
                return f"small moves end {share} off those in float32"
        return None
