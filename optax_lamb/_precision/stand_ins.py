"""Chooses the small arrays that stand in for the parameters, and draws their values.

A stack may treat a leaf by its size, or hold an array of the leaf's shape. So the step is traced
with the real shapes too, and a stand-in is enlarged until it takes the same way as its leaf.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import numpy as np

from optax_lamb._math.array_types import is_half
from optax_lamb._precision.fingerprints import Fingerprint

_SIZES = 2**9, 2**13, 2**16, 2**20  # The numbers of elements to try.
_MOST_ELEMENTS = 2**21  # Of all stand-ins together. So many take about a minute to rehearse.
Shapes = dict[str, jax.ShapeDtypeStruct]  # By the name of the leaf.
Fingerprints = Mapping[str, Fingerprint]
Arrays = dict[str, np.ndarray]


class StandIns(NamedTuple):
    """Leaves whose steps have the same formula share one stand-in, named after the first."""

    shapes: Shapes
    name_for: dict[str, str]  # For each trainable leaf, the name of its stand-in.
    judged: list[str]  # The half-precision leaves whose stand-ins take the same way as they do.

    def draw(self, seed: int, lowest: int, highest: int) -> Arrays:
        """Random values with magnitudes from `2**lowest` to `2**highest`.

        Equal shapes get equal values, as the two halves of `optax.lookahead` need.
        """

        def values(like: jax.ShapeDtypeStruct) -> np.ndarray:
            rng = np.random.default_rng(seed)
            signs = rng.choice([-1, 1], like.shape)
            powers = rng.uniform(lowest, highest, like.shape)
            return np.asarray(signs * 2**powers).astype(like.dtype)

        return {name: values(x) for name, x in self.shapes.items()}


def choose(real: Shapes, wanted: Fingerprints, trace: Callable[[Shapes], Fingerprints]) -> StandIns:
    """`trace` gives the fingerprint of each leaf's step. The `real` shapes gave `wanted`."""
    best, shapes, unlike = StandIns({}, {}, []), dict(real), set(real)
    half = [name for name, x in real.items() if is_half(x) and x.size]
    for size in _SIZES:
        # At first even a smaller leaf gets this size, since more elements give more evidence.
        keeps_shape = {name for name in unlike if size > _SIZES[0] and real[name].size <= size}
        shapes |= {k: real[k] if k in keeps_shape else _resized(real[k], size) for k in unlike}
        try:
            found = trace(shapes)
        except Exception:  # The real shapes raised nothing, so these do not fit the stack.
            continue
        first_with: dict[int, str] = {}
        name_for = {name: first_with.setdefault(found[name].formula, name) for name in real}
        if sum(shapes[name].size for name in first_with.values()) > _MOST_ELEMENTS:
            break
        unlike = {name for name in half if found[name].operations != wanted[name].operations}
        judged = [name for name in half if name not in unlike]
        if len(judged) > len(best.judged):
            best = StandIns({name: shapes[name] for name in first_with.values()}, name_for, judged)
        if not unlike:
            break
    return best


def _resized(leaf: jax.ShapeDtypeStruct, size: int) -> jax.ShapeDtypeStruct:
    """A shape of the same rank with about so many elements.

    A short first axis keeps its length, since it may index layers that each have their own rate.
    """
    kept = leaf.shape[:1] if leaf.ndim > 1 and 0 < leaf.shape[0] <= 128 else ()
    rest = leaf.ndim - len(kept)
    length = max(2, round((size / math.prod(kept)) ** (1 / max(rest, 1))))
    return leaf.update(shape=kept + (length,) * rest)
