"""The default master codec, whose residual is `master - param` in float32.

A residual is usually small enough that the master rounds to the parameter. After a miss it is not,
and then looks like a stale one that was left from another parameter. To tell them apart, a miss is
*sealed*: its lowest bits are replaced with a hash of its parameter.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_lamb._math.rounding import F16_SMALLEST, extra_bits, pass_gradient
from optax_lamb._store.master_codec import MasterCodec, Move, away_from_zero
from optax_lamb._store.registry import register

_SEAL_BITS = 5  # They seldom cost anything: a miss rarely fills more than 19 of float32's 24 bits.


@register
class FloatResidual(MasterCodec):
    option = "float32"
    residual_dtype = np.dtype(np.float32)

    def join(self, param: Array, residual: Array, dtype: np.dtype) -> Array:
        unsealed = residual.view(jnp.uint32) ^ _seal(param)
        seal_fits = unsealed << (32 - _SEAL_BITS) == 0
        miss = jnp.where(seal_fits, pass_gradient(unsealed.view(jnp.float32), residual), 0)
        rest = jnp.where(_is_absorbed(residual, param, dtype), residual, miss)
        return jnp.where(param == 0, param, param + rest)

    def split(self, master: Array, param: Array, dtype: np.dtype) -> Array:
        rest = master - param
        bits = (rest.view(jnp.uint32) >> _SEAL_BITS << _SEAL_BITS) | _seal(param)
        sealed = jnp.where(jnp.isfinite(rest), pass_gradient(bits.view(jnp.float32), rest), 0)
        return jnp.where(_is_absorbed(rest, param, dtype), rest, sealed)

    def nearest_param(self, master: Array, dtype: np.dtype) -> Array:
        return super().nearest_param(away_from_zero(master, dtype), dtype)

    def update_for(self, move: Move) -> Array:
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


def _is_absorbed(residual: Array, param: Array, dtype: np.dtype) -> Array:
    """Whether `param + residual` rounds to `param` in `dtype`, with ties to even.

    It is cheaper to ask float32 the same question: shrink the residual by float32's extra bits, and
    see if adding it changes the parameter. So that a tie goes the same way, the parameter's last
    bit is first copied into float32's last bit.
    """
    bits = param.view(jnp.uint32)
    same_parity = (bits | (bits >> extra_bits(dtype) & 1)).view(jnp.float32)
    absorbed = same_parity + residual * 2.0 ** -extra_bits(dtype) == same_parity
    if dtype == jnp.float16:  # Among its subnormals, the gaps stop shrinking with the value.
        absorbed |= abs(residual) < F16_SMALLEST / 2
    return absorbed
