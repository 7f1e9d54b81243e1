"""The ways to store the float32 master of a 16-bit parameter.

The parameter is the master rounded to 16 bits, and the *residual* in the state holds the rest.

Pretrained weights start exactly on their masters. Rounded to nearest, none would change until its
master had moved by half a ULP, and the model would lag behind. *Dither* makes the parameters change
at different times, so that on average they follow even the smallest move. Each codec with a
residual has its own way to do that.

Users prune, project and load weights without telling the optimizer. So a residual counts only if it
can belong to its parameter: the master that they make must lie within a ULP of it, and the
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

from optax_lamb._base.arrays import (
    F16_SMALLEST,
    F16_SMALLEST_NORMAL,
    NEAREST,
    extra_bits,
    pass_gradient,
    round_with_noise,
    sharded_like,
    subnormal_lift,
    with_sign,
)
from optax_lamb._base.randomness import position_bits, random_bits
from optax_lamb._base.xla_hints import round_quickly, widen_exactly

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
    # True keeps every bit of a parameter whose step is zero, even if its master would round to
    # another value, as a loaded one may. A CPU must then store the steps, which is slow.
    freezes: bool = False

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
        if self.freezes:
            update = pass_gradient(jnp.where(step == 0, NO_STEP, update), update)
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
        chance of the move over the ULP on that side, even at a power of two.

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
        # Where the step nearly cancels the weight, the ULPs around the result are much finer than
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


_SEAL_BITS = 5  # They seldom cost anything: a miss rarely fills more than 19 of float32's 24 bits.


class FloatResidual(MasterCodec):
    """The default master codec, whose residual is `master - param` in float32.

    With dither, each position has its own fixed threshold between two 16-bit values, at which the
    parameter changes from one to the other. The thresholds are spread evenly, so when the masters
    move by a twentieth of a ULP, one parameter in twenty moves by a whole ULP. Without dither,
    every threshold lies halfway. The master is exact either way.

    So a residual is usually under a ULP. After a miss it is not, and then looks like a stale one
    that was left from another parameter. To tell them apart, a miss is *sealed*: its lowest bits
    are replaced with a hash of its parameter.
    """

    option = "float32"
    residual_dtype = np.dtype(np.float32)
    dithers_at_start = False

    def join(self, param: Array, residual: Array, dtype: np.dtype) -> Array:
        unsealed = residual.view(jnp.uint32) ^ _seal(param)
        seal_fits = unsealed << (32 - _SEAL_BITS) == 0
        miss = jnp.where(seal_fits, pass_gradient(unsealed.view(jnp.float32), residual), 0)
        rest = jnp.where(_is_within_one_ulp(residual, param, dtype), residual, miss)
        return jnp.where(param == 0, param, param + rest)

    def split(self, master: Array, param: Array, dtype: np.dtype) -> Array:
        rest = master - param
        bits = (rest.view(jnp.uint32) >> _SEAL_BITS << _SEAL_BITS) | _seal(param)
        sealed = jnp.where(jnp.isfinite(rest), pass_gradient(bits.view(jnp.float32), rest), 0)
        return jnp.where(_is_within_one_ulp(rest, param, dtype), rest, sealed)

    def nearest_param(self, master: Array, dtype: np.dtype) -> Array:
        return super().nearest_param(away_from_zero(master, dtype), dtype)

    def update_for(self, move: Move) -> Array:
        if self.dithers:
            thresholds = position_bits(move.master.shape)
            end = round_with_noise(away_from_zero(move.master, move.dtype), move.dtype, thresholds)
        else:
            end = self.nearest_param(move.master, move.dtype)
        update = move.update_to(end)
        # A parameter of 0 loses its residual. If rounding the update would land there by accident,
        # stop one ULP short.
        ulp = np.uint32(2 ** extra_bits(move.update_dtype))
        shorter = (update.view(jnp.uint32) - ulp).view(jnp.float32)
        lands_on_zero = (update == -move.param) & (end != 0)
        return pass_gradient(jnp.where(lands_on_zero, shorter, update), update)


def _seal(param: Array) -> Array:
    """A hash of the parameter. It is never 0, as the low bits of other residuals often are."""
    return jnp.maximum(param.view(jnp.uint32) * np.uint32(0x9E3779B1) >> (32 - _SEAL_BITS), 1)


def _is_within_one_ulp(residual: Array, param: Array, dtype: np.dtype) -> Array:
    """Whether `param + residual` lies no further out than a neighbour of `param` in `dtype`.

    It is cheaper to ask float32 a like question: shrink the residual so that a ULP becomes half of
    float32's own, and see if adding it changes the parameter.
    """
    is_within = param + residual * 2.0 ** -(extra_bits(dtype) + 1) == param
    if dtype == jnp.float16:  # Among its subnormals, the ULPs stop shrinking with the value.
        is_within |= abs(residual) <= F16_SMALLEST
    return is_within


# The next two codecs keep an integer as the residual: the master's next bits after the parameter's.
#
# Every such integer gives a master that rounds to the parameter, so a stale residual does no harm.
# For the same reason no integer can hold a miss, which is lost. Nor is there room for the
# thresholds of the float32 residual, so these codecs dither by starting each master up to half a
# ULP from its parameter.
#
# An *offset* counts the float32 values that the master lies further from zero than the parameter.


class SplitResidual(MasterCodec):
    """Keeps how many float32 values the master lies further from zero than the parameter."""

    option = "split"
    residual_dtype = np.dtype(np.int16)

    def join(self, param: Array, residual: Array, dtype: np.dtype) -> Array:
        return _add_offset(param, residual, dtype)

    def split(self, master: Array, param: Array, dtype: np.dtype) -> Array:
        return _offset_between(param, master, dtype).astype(jnp.int16)

    def nearest_param(self, master: Array, dtype: np.dtype) -> Array:
        # Ties go away from zero. With ties to even, an even parameter would own the ties on both
        # sides, and need 65,537 different residuals.
        return round_with_noise(away_from_zero(master, dtype), dtype, NEAREST)

    def start(self, param: Array, noise: Array, dtype: np.dtype) -> Array:
        return _random_offset(param, noise, dtype).astype(jnp.int16)


class ByteResidual(MasterCodec):
    """Keeps how many 256ths of a ULP the master lies further from zero than the parameter.

    It rounds the master to those 256ths at random, so that even smaller steps add up.
    """

    option = "split8"
    residual_dtype = np.dtype(np.int8)
    is_random = True

    def join(self, param: Array, residual: Array, dtype: np.dtype) -> Array:
        least_normal = _least_normal(dtype)
        distance = (residual.astype(jnp.int32) << (extra_bits(dtype) - 8)).view(jnp.uint32)
        magnitude = _from_rank(_rank(abs(param), least_normal) + distance, least_normal)
        return _master_with_magnitude(param, magnitude)

    def split(self, master: Array, param: Array, dtype: np.dtype) -> Array:
        least_normal = _least_normal(dtype)
        magnitude = abs(jnp.maximum(jnp.where(param < 0, -master, master), 0))
        distance = (_rank(magnitude, least_normal) - _rank(abs(param), least_normal)).view(
            jnp.int32
        )
        return jnp.clip(distance >> (extra_bits(dtype) - 8), -128, 127).astype(jnp.int8)

    def round_master(self, master: Array, dtype: np.dtype, seed: Array | None) -> Array:
        noise = NEAREST if seed is None else random_bits(seed, master.shape)
        more_bits: Array | int = 8
        if dtype == jnp.float16:
            # A parameter of zero has no residual, so a master within half a ULP of zero cannot be
            # stored. It is rounded to zero or to that half ULP.
            more_bits = jnp.where(abs(master) < F16_SMALLEST / 2, np.uint32(1), np.uint32(8))
        return round_with_noise(master, dtype, noise, more_bits)

    def nearest_param(self, master: Array, dtype: np.dtype) -> Array:
        return round_with_noise(master, dtype, NEAREST)

    def start(self, param: Array, noise: Array, dtype: np.dtype) -> Array:
        return _random_signed_integer(param, noise, 8).astype(jnp.int8)


def _least_normal(dtype: np.dtype) -> float:
    """For `_rank`. A bfloat16 has the range of float32."""
    return F16_SMALLEST_NORMAL if dtype == jnp.float16 else 0.0


def _add_offset(param: Array, offset: Array, dtype: np.dtype) -> Array:
    """The master at this offset."""
    lift = subnormal_lift(param, dtype)
    offset = offset.astype(jnp.int32)
    if dtype == jnp.float16:
        # The user may have replaced a parameter that allowed a longer offset than this one does.
        offset = jnp.maximum(offset, -_reach_towards_zero(param, dtype))
    bits = (abs(param) + lift).view(jnp.int32) + offset
    return _master_with_magnitude(param, bits.view(jnp.float32) - lift)


def _offset_between(param: Array, master: Array, dtype: np.dtype) -> Array:
    """The offset of `master`, or of the nearest master that still rounds to `param`."""
    lift = subnormal_lift(param, dtype)
    magnitude = jnp.maximum(jnp.where(param < 0, -master, master) + lift, 0)
    offset = abs(magnitude).view(jnp.int32) - (abs(param) + lift).view(jnp.int32)
    return jnp.clip(offset, -_reach_towards_zero(param, dtype), _half_ulp(dtype) - 1)


def _random_offset(param: Array, noise: Array, dtype: np.dtype) -> Array:
    """An offset on either side with equal chance, and uniform over that side's whole reach."""
    offset = _random_signed_integer(param, noise, extra_bits(dtype))
    has_double_reach = (offset < 0) & (_reach_towards_zero(param, dtype) > _half_ulp(dtype))
    return jnp.where(has_double_reach, 2 * offset + 1, offset)


def _random_signed_integer(param: Array, noise: Array, bits: int) -> Array:
    """A uniform integer with this many bits, including the sign, to serve as an offset.

    XLA flushes float32's subnormals to zero, so it is not negative for the smallest normal value.
    """
    offset = noise.view(jnp.int32) >> (32 - bits)
    return jnp.where(abs(param) == np.finfo(np.float32).tiny, jnp.maximum(offset, 0), offset)


def _master_with_magnitude(param: Array, magnitude: Array) -> Array:
    """`magnitude` with the sign of `param`. A parameter of zero, inf or NaN is its own master."""
    master = with_sign(magnitude, param)
    return pass_gradient(jnp.where((param != 0) & jnp.isfinite(param), master, param), param)


def _half_ulp(dtype: np.dtype) -> int:
    """Half the ULP between neighbours in `dtype`, as an offset."""
    return 2 ** (extra_bits(dtype) - 1)


def _reach_towards_zero(param: Array, dtype: np.dtype) -> Array | int:
    """How many float32 values closer to zero than `param` its master may lie.

    Two float16 values need twice the usual range: the smallest one, which stands for every master
    down to 0, and the smallest normal one, below which float32's values lie closer together.
    """
    usual = _half_ulp(dtype)
    if dtype != jnp.float16:
        return usual
    reaches_further = (abs(param) == F16_SMALLEST) | (abs(param) == F16_SMALLEST_NORMAL)
    return jnp.where(reaches_further, np.int32(2 * usual), np.int32(usual))


def _rank(magnitude: Array, least_normal: float) -> Array:
    """A uint32 that grows by the same amount from each value of a narrow float to the next.

    The bits of a float32 do that, except among the narrow float's subnormals, which lie below
    `least_normal`. Doubling the normal values frees a binade for those, and they are shifted into
    it. Pass 0 if the narrow float has float32's range.
    """
    lifted = magnitude + jnp.maximum(magnitude, least_normal) if least_normal else magnitude
    return lifted.view(jnp.uint32)


def _from_rank(bits: Array, least_normal: float) -> Array:
    """The inverse of `_rank`."""
    lifted = bits.view(jnp.float32)
    return jnp.minimum(lifted - least_normal, lifted * 0.5) if least_normal else lifted
