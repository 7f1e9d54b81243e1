"""All that is kept only so that the states which earlier releases saved still open."""

import jax.numpy as jnp
import numpy as np

from optax_lamb import _format
from optax_lamb._base.arrays import with_sign
from optax_lamb._storage.buffers import Arrays, BufferCodec
from optax_lamb._storage.packed import SmallFloat, ratio_code_and_scale


class SavedPackedMoments(BufferCodec):
    """Like `Packed2Moments`, but the ratio has 3 bits of exponent and 3 of mantissa."""

    option = "packed"
    stored_dtype = np.dtype(np.uint16)
    state_class = _format.PackedAdamState
    serves = ("moments",)

    def decode(self, stored: Arrays, for_norm: bool = False) -> Arrays:
        word = stored[0].view(jnp.int16).astype(jnp.int32)
        code, scale = ratio_code_and_scale(word)
        ratio = jnp.where(code < 8, code / np.float32(128), SmallFloat(2.0**-5, 3).value_of(code))
        return with_sign(ratio * scale, word), scale * scale

    def store(self, values: Arrays) -> Arrays:
        raise ValueError(
            '`moment_dtype="packed"` only opens saved states. Restore the run into this '
            "optimizer's `init`, and go on with `params, state = optax_lamb.convert_state(state, "
            'params, tx)`, where `tx` has `moment_dtype="packed2"`.'
        )
