"""The default master codec, whose residual is `master - param` in float32.

With dither, each position has its own fixed threshold between two 16-bit values, at which the
parameter changes from one to the other. The thresholds are spread evenly, so when the masters move
by a twentieth of a gap, one parameter in twenty moves by a whole gap. Without dither, every
threshold lies halfway. The master is exact either way.

So a residual is usually under a gap. After a miss it is not, and then looks like a stale one that
was left from another parameter. To tell them apart, a miss is *sealed*: its lowest bits are
replaced with a hash of its parameter.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_lamb._base.arrays import F16_SMALLEST, extra_bits, pass_gradient, round_with_noise
from optax_lamb._base.randomness import position_bits
from optax_lamb._storage.masters import MasterCodec, Move, away_from_zero

_SEAL_BITS = 5  # They seldom cost anything: a miss rarely fills more than 19 of float32's 24 bits.


class FloatResidual(MasterCodec):
    option = "float32"
    residual_dtype = np.dtype(np.float32)
    dithers_at_start = False

    def join(self, param: Array, residual: Array, dtype: np.dtype) -> Array:
        unsealed = residual.view(jnp.uint32) ^ _seal(param)
        seal_fits = unsealed << (32 - _SEAL_BITS) == 0
        miss = jnp.where(seal_fits, pass_gradient(unsealed.view(jnp.float32), residual), 0)
        rest = jnp.where(_is_within_a_gap(residual, param, dtype), residual, miss)
        return jnp.where(param == 0, param, param + rest)

    def split(self, master: Array, param: Array, dtype: np.dtype) -> Array:
        rest = master - param
        bits = (rest.view(jnp.uint32) >> _SEAL_BITS << _SEAL_BITS) | _seal(param)
        sealed = jnp.where(jnp.isfinite(rest), pass_gradient(bits.view(jnp.float32), rest), 0)
        return jnp.where(_is_within_a_gap(rest, param, dtype), rest, sealed)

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
        # stop one gap short.
        gap = np.uint32(2 ** extra_bits(move.update_dtype))
        shorter = (update.view(jnp.uint32) - gap).view(jnp.float32)
        lands_on_zero = (update == -move.param) & (end != 0)
        return pass_gradient(jnp.where(lands_on_zero, shorter, update), update)


def _seal(param: Array) -> Array:
    """A hash of the parameter. It is never 0, as the low bits of other residuals often are."""
    return jnp.maximum(param.view(jnp.uint32) * np.uint32(0x9E3779B1) >> (32 - _SEAL_BITS), 1)


def _is_within_a_gap(residual: Array, param: Array, dtype: np.dtype) -> Array:
    """Whether `param + residual` lies no further out than a neighbour of `param` in `dtype`.

    It is cheaper to ask float32 a like question: shrink the residual so that a gap becomes half of
    float32's own, and see if adding it changes the parameter.
    """
    is_within = param + residual * 2.0 ** -(extra_bits(dtype) + 1) == param
    if dtype == jnp.float16:  # Among its subnormals, the gaps stop shrinking with the value.
        is_within |= abs(residual) <= F16_SMALLEST
    return is_within
