"""Every codec that users can ask for, and which of them wrote an array of a state.

A state does not name its codecs, but its fields and dtypes tell. So no two codecs may keep the same
dtype in the same field.
"""

from typing import NamedTuple

import numpy as np
import optax

from optax_lamb._base import checks
from optax_lamb._format import MomentumSgdState
from optax_lamb._storage.buffers import Bfloat16Buffers, BufferCodec, Float16Buffers, Float32Buffers
from optax_lamb._storage.masters import (
    ByteResidual,
    FloatResidual,
    MasterCodec,
    SplitResidual,
    StochasticWeights,
)
from optax_lamb._storage.packed import Packed2Moments, SavedPackedMoments

# By the value of `master_weights` or `storage`.
MASTER_CODECS: dict[str | None, type[MasterCodec]] = {
    x.option: x
    for x in (FloatResidual, SplitResidual, ByteResidual, StochasticWeights, MasterCodec)
}
# By the value of `moment_dtype` or `momentum_dtype`.
BUFFER_CODECS: dict[str, BufferCodec] = {
    x.option: x()
    for x in (Bfloat16Buffers, Float16Buffers, Float32Buffers, SavedPackedMoments, Packed2Moments)
}
MOMENTS = ("mu", "nu")  # In the order in which a codec decodes them.


def master_codec_for(name: str, value: object) -> type[MasterCodec]:
    """The codec that this value of `master_weights` or `storage` asks for."""
    if not isinstance(value, str | None) or value not in MASTER_CODECS:
        raise ValueError(f"`{name}` must be one of {tuple(MASTER_CODECS)}; got {value!r}.")
    return MASTER_CODECS[value]


def buffer_codec_for(name: str, value: object, buffer: str, reason: str = "") -> BufferCodec | None:
    """The same for a `buffer`, which is "moments" or "trace". None if the value is None."""
    choices = [option for option, codec in BUFFER_CODECS.items() if buffer in codec.serves]
    found = checks.choice(name, value, choices, reason)
    return None if found is None else BUFFER_CODECS[found]


class BufferField(NamedTuple):
    """A field of a state class that a buffer codec writes."""

    kind: type
    name: str
    argument: str  # The option that chooses the codec.
    holds_both_moments: bool = False


def buffer_fields() -> list[BufferField]:
    own_classes = dict.fromkeys(x.state_class for x in BUFFER_CODECS.values())
    return [
        *(BufferField(optax.ScaleByAdamState, name, "moment_dtype") for name in MOMENTS),
        BufferField(MomentumSgdState, "trace", "momentum_dtype"),
        *(BufferField(x, x._fields[1], "moment_dtype", True) for x in own_classes if x),
    ]


def buffer_codec_of(field: BufferField, dtype: np.dtype) -> BufferCodec | None:
    """None for floats that no option asks for, such as those of a complex or a float64 leaf."""
    mark = field.kind if field.holds_both_moments else None, dtype
    codecs = BUFFER_CODECS.values()
    return next((x for x in codecs if (x.state_class, x.stored_dtype) == mark), None)


def master_codec_of(residual_dtype: np.dtype | None) -> MasterCodec | None:
    """None if no codec has such a residual. Those with no residual are all alike outside a step."""
    options = _storages_with(residual_dtype)
    return MASTER_CODECS[options[0]]() if options else None


def describe_residual(dtype: np.dtype | None, argument: str) -> str:
    """For an error: the dtype, and the values of `argument` that give it."""
    options = " or ".join(map(repr, _storages_with(dtype)))
    return f"{dtype} ({argument}={options})" if options else str(dtype)


def _storages_with(residual_dtype: np.dtype | None) -> list[str | None]:
    # Compared as text, because NumPy takes None to equal float64.
    return [k for k, x in MASTER_CODECS.items() if str(x.residual_dtype) == str(residual_dtype)]
