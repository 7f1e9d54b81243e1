"""Random bits that depend only on the key, the step, the leaf and the position in the leaf.

A step has one *seed*, and each array that is rounded at random has a constant *salt*. Together
they start a hash of the positions, so a resumed run repeats itself, on any mesh.
"""

import functools
import math
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_lamb._base.arrays import NEAREST

Key = int | Array  # An integer, a PRNG key, or the raw data of one.
# The fractional part of the golden ratio, in units of 2**-32. Its multiples keep far apart from one
# another, and so fill the range of a uint32 most evenly.
_GOLDEN = np.uint32(0x9E3779B9)
_FACTORS = np.uint32(0x7FEB352D), np.uint32(0x846CA68B)


class NoiseSource(NamedTuple):
    """The source of noise for one array in one step."""

    seed: Array
    step: Array

    @classmethod
    def for_step(cls, key: Key, step: Array, steps_per_seed: int) -> "NoiseSource":
        """The source for a whole step. Each array salts its seed to get its own."""
        step = step.astype(jnp.uint32)
        return cls(step_seed(key, step // steps_per_seed), step)

    def draw(self, shape: tuple[int, ...]) -> Array:
        """A uniform uint32 for each position, which is new for each seed."""
        return random_bits(self.seed, shape)

    def draw_pair(self, shape: tuple[int, ...], steps_per_seed: int) -> tuple[Array, Array]:
        """Two such arrays from one hash. The first is independent from one step to the next.

        The second is *stratified*. Its range is cut into `steps_per_seed` strata, a power of two,
        and the steps that share a seed visit each stratum once. So a rounding whose chance is 1 in
        128 happens 4 times in 512 steps, not now 1 and now 8. Each position goes through the strata
        with a random stride of its own. A shared stride would fall in step with periodic gradients.
        """
        # One factor serves both, since each scalar costs a GPU a kernel. Its upper bits are random.
        # Its lower bits count through the odd numbers, and so do those of the product, reordered.
        counted = 2 * steps_per_seed
        factor = _mix(self.step) * counted + (2 * self.step + 1) % counted
        bits = rough_bits(self.seed, shape)
        product = (bits | 1) * factor
        return product, bits + product * np.uint32(2**32 // counted)


def step_seed(key: Key, step: Array) -> Array:
    """The uint32 seed of a step."""
    words: Array | np.ndarray
    if isinstance(key, int):
        words = np.array(divmod(key % 2**64, 2**32), np.uint32)
    elif jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        words = jax.random.key_data(key)
    else:  # A raw key, or the array that `optax.inject_hyperparams` makes of an integer.
        words = jnp.ravel(key).astype(jnp.uint32)
    # A leading word of zero changes nothing, so 7 and `jax.random.key(7)` give the same seed.
    seed = functools.reduce(lambda seed, word: _mix(seed ^ word), words, jnp.uint32(0))
    return _mix(seed + step.astype(jnp.uint32))


def salt(leaf_name: str, purpose: str) -> np.ndarray:
    """The salt for one array of one leaf. `purpose` names the array, as "mu" does.

    Only its first uint32 is used. The second differs from that, so that XLA cannot reduce the array
    to a scalar. `salted` says why.
    """
    number = np.uint32(zlib.crc32(f"{purpose}:{leaf_name}".encode()))
    return np.array([number, ~number])


def random_bits(seed: Array, shape: tuple[int, ...]) -> Array:
    """A uint32 for each position. At any one position, no two seeds give the same bits."""
    bits = rough_bits(seed, shape)
    return bits ^ (bits >> 16)


def rough_bits(seed: Array, shape: tuple[int, ...]) -> Array:
    """The same, but the lowest bits are not well mixed. That serves a caller who multiplies them.

    The positions are numbered consecutively from a start that the seed picks, and each number is
    hashed. That fuses into the loop that uses it, in about ten integer operations, where
    `jax.random.bits` runs twenty rounds of Threefry.
    """
    counter = seed
    # Every operation must depend on the seed. XLA would lift one that does not out of a training
    # loop, and keep its result in memory.
    for axis, size in enumerate(shape):
        index = lax.broadcasted_iota(jnp.uint32, shape, axis)
        if _outnumbers_uint32([size]):
            # `index` wraps around on this axis. A float index is coarse but does not wrap, so it
            # tells apart the positions that share an `index`.
            coarse_index = lax.broadcasted_iota(jnp.float32, shape, axis).view(jnp.uint32)
            counter = _mix(_mix(counter + coarse_index) + index)
        elif _outnumbers_uint32(shape[axis:]):
            # Too many positions to number in a row, so each slice gets a random start of its own.
            counter = _mix(counter + index)
        elif axis == 0:
            # No factor here: arithmetic on the seed alone would cost a GPU another kernel.
            counter = counter + index
        else:
            # The factor is odd, because an even one would shift the seed's top bits out.
            counter = counter * (jnp.asarray(size, jnp.uint32) | 1) + index
    return _scramble(counter)


def position_bits(shape: tuple[int, ...]) -> Array:
    """A uint32 for each position that depends on nothing else. Its upper bits are uniform.

    All axes are treated alike, so a tied weight and its transposed copy get the same bits. The
    first position gets `NEAREST`, which suits a leaf of one element best.
    """
    product = jnp.ones(shape, jnp.uint32)
    for axis in range(len(shape)):
        # Each factor is odd, because even ones would shift the product's top bits out.
        product *= 2 * lax.broadcasted_iota(jnp.uint32, shape, axis) * _GOLDEN + 1
    return _scramble(product) + (NEAREST - _scramble(jnp.ones((), jnp.uint32)))


def _outnumbers_uint32(sizes: Sequence[int]) -> bool:
    """Whether `rough_bits` cannot number the positions along these axes in 32 bits."""
    return math.prod(x | 1 for x in sizes if not jax.export.is_symbolic_dim(x)) > 2**32


def _mix(x: Array) -> Array:
    """A bijection on uint32 in which every input bit affects every output bit (lowbias32)."""
    x = (x ^ (x >> 16)) * _FACTORS[0]
    x = (x ^ (x >> 15)) * _FACTORS[1]
    return x ^ (x >> 16)


def _scramble(x: Array) -> Array:
    """A cheaper bijection, whose upper bits are as good for consecutive numbers.

    Without `_mix`'s first shift, a constant second factor would leave neighbours correlated.
    """
    x = x * _FACTORS[0]
    x = x ^ (x >> 15)
    return x * (x + x + _FACTORS[1])
