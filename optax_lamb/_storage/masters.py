"""What all ways to store the float32 master of a half-precision parameter have in common.

The parameter is the master rounded to 16 bits, and the *residual* in the state holds the rest.

Pretrained weights start exactly on their masters. Rounded to nearest, none would change until its
master had moved by half a gap, and the model would lag behind. *Dither* makes the parameters change
at different times, so that on average they follow even the smallest move. Each codec with a
residual has its own way to do that.

Users prune, project and load weights without telling the optimizer. So a residual counts only if it
can belong to its parameter: the master that they make must lie within a gap of it, and the
parameter must not be zero. In return, a codec gives a parameter of zero only to a master of zero.

The optimizer cannot set a parameter. It returns an update, which the user adds. A 16-bit update
cannot always make the parameter land on the rounded master, most often when a weight crosses zero.
We call that a *miss*.
"""

import dataclasses
import functools
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_lamb._base.arrays import F16_SMALLEST, pass_gradient, round_with_noise, with_sign
from optax_lamb._base.randomness import random_bits
from optax_lamb._base.xla_hints import round_quickly, widen_exactly
from optax_lamb._math.array_types import sharded_like

NO_STEP = -0.0  # Adding it keeps every bit of a parameter. Adding 0.0 would turn -0.0 into 0.0.


class Move(NamedTuple):
    """One step of one parameter. The arrays are float32."""

    param: Array  # Before the step.
    step: Array
    master: Array  # After the step.
    dtype: np.dtype  # The one that the parameter is stored in.
    update_dtype: np.dtype
    seed: Array | None

    def update_to(self, end: Array) -> Array:
        """`end - param`, rounded to the update's dtype. Between equal infinities it is 0."""
        exact = pass_gradient(jnp.where(end == self.param, 0, end - self.param), end - self.param)
        return round_quickly(exact, self.dtype) if self.update_dtype == self.dtype else exact


@dataclasses.dataclass(frozen=True)
class MasterCodec:
    """The base of the master codecs. By itself it keeps no residual, and rounds to nearest.

    Callers use `decode`, `encode`, `store` and `start`. A subclass with a residual defines `join`
    and `split`, and any subclass may override the three methods that follow those. All of these
    get float32 arrays, and the 16-bit `dtype` that the parameter is stored in.
    """

    update_dtype: np.dtype | None = None  # None is the parameter's own.
    dithers: bool = False

    option: ClassVar[str | None] = None  # The value of `master_weights` that asks for it.
    residual_dtype: ClassVar[np.dtype | None] = None
    is_random: ClassVar[bool] = False  # Whether a step needs a seed.
    dithers_at_start: ClassVar[bool] = True  # True dithers in `start`; False in `update_for`.

    @property
    def residual_can_hold_master(self) -> bool:
        """Whether a CPU can decode the master into the residual's own memory during a step.

        The master then needs no scratch, and the first pass is short enough to vectorise. But the
        old residual is gone for the rest of the step, and a skipped step must keep it. So on a
        skipped step `decode` returns the residual in place of the master, and `encode` writes that
        back.
        """
        return self.residual_dtype == np.dtype(np.float32)

    def decode(self, param: Array, residual: Array | None, skip: Array | None = None) -> Array:
        """The full-precision weight."""
        wide = widen_exactly(param)
        if residual is None:
            return wide
        # On explicit mesh axes, a sum may mix a split array with a whole one, but a select may not.
        # So both get the sharding that their sum has.
        total = wide + residual.astype(wide.dtype)
        wide, residual = sharded_like(wide, total), sharded_like(residual, total)
        master = self.join(wide, residual, param.dtype)
        return old_if_skipped(skip, residual, master) if self.residual_can_hold_master else master

    def encode(
        self,
        param: Array,
        residual: Array | None,
        master: Array,
        step: Array,
        seed: Array | None,
        skip: Array | None,
    ) -> tuple[Array, Array | None]:
        """The update and the new residual that together add `step` to the decoded `master`."""
        dtype = param.dtype
        update_dtype = dtype if self.update_dtype is None else self.update_dtype
        master = self.round_master(master + old_if_skipped(skip, NO_STEP, step), dtype, seed)
        wide, step = (sharded_like(x, master) for x in (widen_exactly(param), step))
        update = self.update_for(Move(wide, step, master, dtype, update_dtype, seed))
        update = old_if_skipped(skip, NO_STEP, update).astype(update_dtype)
        update = sharded_like(update, param)
        if residual is None:
            return update, None
        # This is the expression in `optax.apply_updates`, so that XLA computes it once for both.
        new_param = widen_exactly((param.astype(update_dtype) + update).astype(dtype))
        new = self.split(master, sharded_like(new_param, master), dtype)
        old = master if self.residual_can_hold_master else sharded_like(residual, master)
        return update, sharded_like(old_if_skipped(skip, old, new), residual)

    def store(self, master: Array, dtype: np.dtype) -> tuple[Array, Array | None]:
        """The parameter and the residual that come closest to `master`, outside a step."""
        master = self.round_master(master, dtype, None)
        param = self.nearest_param(master, dtype)
        residual = None if self.residual_dtype is None else self.split(master, param, dtype)
        return param.astype(dtype), residual

    def start(self, param: Array, noise: Array, dtype: np.dtype) -> Array:
        """Dithers by turning a uniform uint32 into a first residual, in place of zero.

        The master lies on either side of `param` with equal chance, and evenly up to the point
        where it would round to a neighbour. A small move then carries it past that point with a
        chance of the move over the gap on that side, even at a power of two.

        `param` may be a placeholder, so the residual must also suit the weight that replaces it.
        """
        raise NotImplementedError

    def join(self, param: Array, residual: Array, dtype: np.dtype) -> Array:
        """The master. If the residual cannot belong to `param`, it must still be close to it."""
        raise NotImplementedError

    def split(self, master: Array, param: Array, dtype: np.dtype) -> Array:
        """The residual. After a miss, `param` is not the value that `master` rounds to."""
        raise NotImplementedError

    def round_master(self, master: Array, dtype: np.dtype, seed: Array | None) -> Array:
        """`master`, with only the bits that can be stored. Without a seed, it rounds to nearest."""
        return master

    def nearest_param(self, master: Array, dtype: np.dtype) -> Array:
        return round_quickly(master, dtype)

    def update_for(self, move: Move) -> Array:
        return move.update_to(self.nearest_param(move.master, move.dtype))


class StochasticWeights(MasterCodec):
    """Rounds each new weight up or down at random, so that it is right in expectation."""

    option = "stochastic"
    is_random = True

    def update_for(self, move: Move) -> Array:
        # Where the step nearly cancels the weight, the gaps around the result are much finer than
        # a 16-bit update can resolve. There we round the step and not the result. That has no bias
        # either, because adding such a step is exact.
        assert move.seed is not None
        cancels = abs(move.master) <= jnp.minimum(abs(move.param), abs(move.step))
        cancels &= move.update_dtype == move.dtype
        noise = random_bits(move.seed, move.param.shape)
        rounded = round_with_noise(jnp.where(cancels, move.step, move.master), move.dtype, noise)
        return jnp.where(cancels, rounded, move.update_to(rounded))


def old_if_skipped(skip: Array | None, old: Array | float, new: Array) -> Array:
    """`skip` is true on a step that loss scaling skips, or None where no step is ever skipped."""
    return new if skip is None else jnp.where(skip, old, new)


@functools.partial(jax.jit, static_argnums=0, inline=True)
def decode_master(
    codec: MasterCodec, param: Array, residual: Array | None, skip: Array | None = None
) -> Array:
    """`codec.decode`, traced only once for each type of leaf."""
    return codec.decode(param, residual, skip)


def away_from_zero(master: Array, dtype: np.dtype) -> Array:
    """`master`, but if it is not zero, large enough that it does not round to zero in `dtype`."""
    if dtype != jnp.float16:
        return master
    lifted = with_sign(jnp.maximum(abs(master), F16_SMALLEST), master)
    return pass_gradient(jnp.where(master == 0, master, lifted), master)
