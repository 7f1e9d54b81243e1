"""The ways to store the float32 master of a half-precision parameter.

Weights get pruned, projected and loaded without a word to the optimizer. So a residual counts only
if it can belong to its parameter: if their sum rounds to that parameter, and it is not zero. In
return, only a master of zero is given a parameter of zero.

A 16-bit update cannot always land on the rounded master, most often when a weight crosses zero.
A float32 residual then carries the miss, sealed with a hash of the parameter in its lowest
bits. A split residual has no room for a seal, and loses the miss.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_lamb._backend.fusion import can_hold_master, cast_exact, widen_exactly
from optax_lamb._math import rounding
from optax_lamb._math.rounding import (
    F16_SMALLEST,
    F16_SMALLEST_NORMAL,
    NEAREST,
    extra_bits,
    pass_gradient,
)
from optax_lamb._store.skipping import NO_STEP, old_if_skipped
from optax_lamb._tree import Leaf
from optax_lamb._tree.leaf import sharded_like

_SEAL_BITS = 5  # A miss seldom fills more than 19 of float32's 24 bits.


class Move(NamedTuple):
    """One step of one parameter. The arrays are float32."""

    param: Array
    step: Array
    master: Array  # After the step.
    dtype: np.dtype
    update_dtype: np.dtype
    seed: Array | None

    def update_to(self, end: Array) -> Array:
        """`end - param` as the update's dtype holds it, but 0 between equal infinities."""
        gap = pass_gradient(jnp.where(end == self.param, 0, end - self.param), end - self.param)
        return rounding.round_nearest(gap, self.dtype) if self.update_dtype == self.dtype else gap


@dataclasses.dataclass(frozen=True)
class MasterCodec:
    """Keeps no master, and rounds each new weight to nearest.

    Another storage overrides `_nearest` or `_update`. One with a residual also defines `_join`,
    `_split` and `dither`. They are given the parameter in float32, and the dtype it is stored in.

    `dither(param, noise, dtype)` turns a uniform uint32 into a residual whose master still rounds
    to the parameter. It lies on either side with equal chance, and evenly up to the point where it
    would round to a neighbour. A small move then carries it past that point with a chance of the
    move over the gap on that side, so the parameter follows in expectation, even at a power of two.
    """

    update_dtype: np.dtype | None = None
    residual_dtype: ClassVar[np.dtype | None] = None
    is_random: ClassVar[bool] = False
    _join: ClassVar[Callable[..., Array]]
    _split: ClassVar[Callable[..., Array]]
    dither: ClassVar[Callable[..., Array]]

    def decode(self, leaf: Leaf, skip: Array | None = None) -> Array:
        """The full-precision weight."""
        param, residual = widen_exactly(leaf.value), leaf.residual
        if residual is None:
            return param
        # On explicit mesh axes, a sum may mix a split array with a whole one, but a select may not.
        total = param + residual.astype(param.dtype)
        param, residual = sharded_like(param, total), sharded_like(residual, total)
        master = self._join(param, residual, leaf.value.dtype)
        return old_if_skipped(skip, residual, master) if can_hold_master(residual) else master

    def encode(
        self, leaf: Leaf, master: Array, step: Array, seed: Array | None, skip: Array | None
    ) -> tuple[Array, Array | None]:
        """The update that moves the parameter next to `master + step`, and the new residual."""
        dtype = leaf.value.dtype
        update_dtype = dtype if self.update_dtype is None else self.update_dtype
        master = self._kept(master + old_if_skipped(skip, NO_STEP, step), dtype, seed)
        param, step = (sharded_like(x, master) for x in (widen_exactly(leaf.value), step))
        update = self._update(Move(param, step, master, dtype, update_dtype, seed))
        update = cast_exact(old_if_skipped(skip, NO_STEP, update), update_dtype, read_back=False)
        update = sharded_like(update, leaf.value)
        if leaf.residual is None:
            return update, None
        # The same expression as in optax.apply_updates, so that XLA computes it once for both.
        landed = widen_exactly((leaf.value.astype(update_dtype) + update).astype(dtype))
        residual = self._split(master, sharded_like(landed, master), dtype)
        old = master if can_hold_master(leaf.residual) else sharded_like(leaf.residual, master)
        return update, sharded_like(old_if_skipped(skip, old, residual), leaf.residual)

    def store(self, master: Array, dtype: np.dtype) -> tuple[Array, Array | None]:
        """The parameter and the residual that come closest to `master`, outside a step."""
        master = self._kept(master, dtype, None)
        param = self._nearest(master, dtype)
        residual = None if self.residual_dtype is None else self._split(master, param, dtype)
        return param.astype(dtype), residual

    def _kept(self, master: Array, dtype: np.dtype, seed: Array | None) -> Array:
        """`master`, rounded to the bits that the residual has room for."""
        return master

    def _nearest(self, master: Array, dtype: np.dtype) -> Array:
        return rounding.round_nearest(master, dtype)

    def _update(self, move: Move) -> Array:
        return move.update_to(self._nearest(move.master, move.dtype))


class StochasticWeights(MasterCodec):
    is_random = True

    def _update(self, move: Move) -> Array:
        # A 16-bit update cannot reach every value next to a sum that cancels. There the step is
        # rounded instead, which keeps the result unbiased: adding it is then exact.
        assert move.seed is not None
        cancels = abs(move.master) <= jnp.minimum(abs(move.param), abs(move.step))
        cancels &= move.update_dtype == move.dtype
        noise = rounding.random_bits(move.seed, move.param.shape)
        exact = jnp.where(cancels, move.step, move.master)
        rounded = rounding.round_with_noise(exact, move.dtype, noise)
        return jnp.where(cancels, rounded, move.update_to(rounded))


class RoundedSteps(MasterCodec):
    """For a rule whose steps are already values of the parameter's dtype."""

    def _update(self, move: Move) -> Array:
        # XLA may drop the rounding after a float32 addition, so such an update must land exactly.
        return move.step if move.update_dtype == move.dtype else super()._update(move)


class FloatResidual(MasterCodec):
    """Keeps `master - param`."""

    residual_dtype = np.dtype(np.float32)

    def _nearest(self, master: Array, dtype: np.dtype) -> Array:
        return rounding.round_nearest(_off_zero(master, dtype), dtype)

    def _update(self, move: Move) -> Array:
        end = self._nearest(move.master, move.dtype)
        update, gap = move.update_to(end), np.uint32(2 ** extra_bits(move.update_dtype))
        # It is shortened if only its own rounding would land it on zero.
        shorter = (update.view(jnp.uint32) - gap).view(jnp.float32)
        lands_on_zero = (update == -move.param) & (end != 0)
        return pass_gradient(jnp.where(lands_on_zero, shorter, update), update)

    def _join(self, param: Array, residual: Array, dtype: np.dtype) -> Array:
        bits = residual.view(jnp.uint32) ^ _seal(param)
        is_sealed = bits << (32 - _SEAL_BITS) == 0
        miss = jnp.where(is_sealed, pass_gradient(bits.view(jnp.float32), residual), 0)
        rest = jnp.where(_rounds_away(residual, param, dtype), residual, miss)
        return jnp.where(param == 0, param, param + rest)

    def _split(self, master: Array, param: Array, dtype: np.dtype) -> Array:
        rest = master - param
        bits = (rest.view(jnp.uint32) >> _SEAL_BITS << _SEAL_BITS) | _seal(param)
        sealed = jnp.where(jnp.isfinite(rest), pass_gradient(bits.view(jnp.float32), rest), 0)
        return jnp.where(_rounds_away(rest, param, dtype), rest, sealed)

    def dither(self, param: Array, noise: Array, dtype: np.dtype) -> Array:
        split = SplitResidual()
        master = split._join(param, split.dither(param, noise, dtype), dtype)
        # The two storages break ties differently, so one draw may round to a neighbour here.
        master = jnp.where(self._nearest(master, dtype) == param, master, param)
        return self._split(master, param, dtype)


class SplitResidual(MasterCodec):
    """Keeps how many float32 steps the master lies further from zero than the parameter."""

    residual_dtype = np.dtype(np.int16)

    def _nearest(self, master: Array, dtype: np.dtype) -> Array:
        # Ties to even would need 65,537 different residuals, so they go away from zero.
        return rounding.round_with_noise(_off_zero(master, dtype), dtype, NEAREST)

    def _join(self, param: Array, residual: Array, dtype: np.dtype) -> Array:
        lift = rounding.subnormal_lift(param, dtype)
        steps = residual.astype(jnp.int32)
        if dtype == jnp.float16:  # A long residual may be left from a weight that was replaced.
            steps = jnp.maximum(steps, -_steps_below(param, dtype))
        bits = (abs(param) + lift).view(jnp.int32) + steps
        return _signed_like(param, bits.view(jnp.float32) - lift)

    def _split(self, master: Array, param: Array, dtype: np.dtype) -> Array:
        lift = rounding.subnormal_lift(param, dtype)
        magnitude = jnp.maximum(jnp.where(param < 0, -master, master) + lift, 0)
        steps = abs(magnitude).view(jnp.int32) - (abs(param) + lift).view(jnp.int32)
        return jnp.clip(steps, -_steps_below(param, dtype), _half_gap(dtype) - 1).astype(jnp.int16)

    def dither(self, param: Array, noise: Array, dtype: np.dtype) -> Array:
        steps = _random_steps(param, noise, extra_bits(dtype))
        is_stretched = (steps < 0) & (_steps_below(param, dtype) > _half_gap(dtype))
        return jnp.where(is_stretched, 2 * steps + 1, steps).astype(jnp.int16)


class ByteResidual(MasterCodec):
    """Keeps how many 256ths of a gap the master lies further from zero than the parameter."""

    residual_dtype = np.dtype(np.int8)
    is_random = True

    def _kept(self, master: Array, dtype: np.dtype, seed: Array | None) -> Array:
        noise = NEAREST if seed is None else rounding.random_bits(seed, master.shape)
        finer: Any = 8
        if dtype == jnp.float16:  # Zero has no residual, so nothing lies within half a gap of it.
            finer = jnp.where(abs(master) < F16_SMALLEST / 2, np.uint32(1), np.uint32(8))
        return rounding.round_with_noise(master, dtype, noise, finer)

    def _nearest(self, master: Array, dtype: np.dtype) -> Array:
        return rounding.round_with_noise(master, dtype, NEAREST)

    def _join(self, param: Array, residual: Array, dtype: np.dtype) -> Array:
        least = F16_SMALLEST_NORMAL * (dtype == jnp.float16)
        steps = (residual.astype(jnp.int32) << (extra_bits(dtype) - 8)).view(jnp.uint32)
        magnitude = rounding.from_rank(rounding.rank(abs(param), least) + steps, least)
        return _signed_like(param, magnitude)

    def _split(self, master: Array, param: Array, dtype: np.dtype) -> Array:
        least = F16_SMALLEST_NORMAL * (dtype == jnp.float16)
        magnitude = abs(jnp.maximum(jnp.where(param < 0, -master, master), 0))
        steps = (rounding.rank(magnitude, least) - rounding.rank(abs(param), least)).view(jnp.int32)
        return jnp.clip(steps >> (extra_bits(dtype) - 8), -128, 127).astype(jnp.int8)

    def dither(self, param: Array, noise: Array, dtype: np.dtype) -> Array:
        return _random_steps(param, noise, 8).astype(jnp.int8)


def _half_gap(dtype: np.dtype) -> int:
    """Half the distance between neighbours in `dtype`, in float32 steps."""
    return 2 ** (extra_bits(dtype) - 1)


def _steps_below(param: Array, dtype: np.dtype) -> Array | int:
    """How many float32 steps closer to zero than `param` a split master may lie.

    Two float16 values need twice the usual range: the smallest one, which stands for every master
    down to 0, and the smallest normal one, below which float32's steps are finer.
    """
    usual = _half_gap(dtype)
    if dtype != jnp.float16:
        return usual
    reaches_further = (abs(param) == F16_SMALLEST) | (abs(param) == F16_SMALLEST_NORMAL)
    return jnp.where(reaches_further, np.int32(2 * usual), np.int32(usual))


def _random_steps(param: Array, noise: Array, bits: int) -> Array:
    """A uniform signed integer of so many bits.

    XLA flushes float32's subnormals to zero, so no master is put below the smallest normal value.
    """
    steps = noise.view(jnp.int32) >> (32 - bits)
    return jnp.where(abs(param) == np.finfo(np.float32).tiny, jnp.maximum(steps, 0), steps)


def _signed_like(param: Array, magnitude: Array) -> Array:
    """The master of this magnitude. A parameter that is zero or not finite is its own master."""
    master = jnp.where(param < 0, -magnitude, magnitude)
    return pass_gradient(jnp.where((param != 0) & jnp.isfinite(param), master, param), param)


def _off_zero(master: Array, dtype: np.dtype) -> Array:
    """`master`, but no closer to zero than `dtype` can hold, unless it is zero."""
    if dtype != jnp.float16:
        return master
    lifted = rounding.with_sign(jnp.maximum(abs(master), F16_SMALLEST), master)
    return pass_gradient(jnp.where(master == 0, master, lifted), master)


def _seal(param: Array) -> Array:
    return jnp.maximum(param.view(jnp.uint32) * np.uint32(0x9E3779B1) >> (32 - _SEAL_BITS), 1)


def _rounds_away(residual: Array, param: Array, dtype: np.dtype) -> Array:
    """Whether `param + residual` rounds to `param`, ties to even.

    It does if float32 absorbs a residual that is smaller by its extra bits, which is cheap to try.
    """
    bits = param.view(jnp.uint32)
    same_parity = (bits | (bits >> extra_bits(dtype) & 1)).view(jnp.float32)
    absorbed = same_parity + residual * 2.0 ** -extra_bits(dtype) == same_parity
    return absorbed | (abs(residual) < F16_SMALLEST / 2) if dtype == jnp.float16 else absorbed


STORAGES: dict[str | None, type[MasterCodec]] = {
    "float32": FloatResidual,
    "split": SplitResidual,
    "split8": ByteResidual,
    "stochastic": StochasticWeights,
    None: MasterCodec,
}
BY_RESIDUAL = {kind.residual_dtype: kind() for kind in STORAGES.values()}
decode_master = jax.jit(MasterCodec.decode, static_argnums=0)  # Traced once for each shape.
