"""Which codec wrote an array of a state. A state does not say, but its fields and dtypes tell."""

from typing import NamedTuple

import numpy as np
import optax

from optax_lamb._optimizers.sgd import MomentumSgdState
from optax_lamb._store import BufferCodec, MasterCodec, registry

MOMENTS = ("mu", "nu")  # In the order in which a codec decodes them.


class BufferField(NamedTuple):
    """A field of a state class that a buffer codec writes."""

    kind: type
    name: str
    argument: str  # The option that chooses the codec.
    holds_both_moments: bool = False


def buffer_fields() -> list[BufferField]:
    own_classes = dict.fromkeys(x.state_class for x in registry.BUFFER_CODECS.values())
    return [
        *(BufferField(optax.ScaleByAdamState, name, "moment_dtype") for name in MOMENTS),
        BufferField(MomentumSgdState, "trace", "momentum_dtype"),
        *(BufferField(x, x._fields[1], "moment_dtype", True) for x in own_classes if x),
    ]


def buffer_codec_of(field: BufferField, dtype: np.dtype) -> BufferCodec | None:
    """None for floats that no option asks for, such as those of a complex or a float64 leaf."""
    mark = field.kind if field.holds_both_moments else None, dtype
    codecs = registry.BUFFER_CODECS.values()
    return next((x for x in codecs if (x.state_class, x.stored_dtype) == mark), None)


def master_codec_of(residual_dtype: np.dtype | None) -> MasterCodec | None:
    """None if no codec has such a residual. Those with no residual are all alike outside a step."""
    options = registry.storages_with(residual_dtype)
    return registry.MASTER_CODECS[options[0]]() if options else None
