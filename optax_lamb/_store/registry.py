"""Every codec that users can ask for, by the value of the option that asks for it.

The options' checks, the errors and the description of a state all look codecs up here.
"""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from optax_lamb._store.buffer_codec import BufferCodec
from optax_lamb._store.master_codec import MasterCodec
from optax_lamb._tree import checks

MASTER_CODECS: dict[str | None, type[MasterCodec]] = {}  # By `master_weights` or `storage`.
BUFFER_CODECS: dict[str, BufferCodec] = {}  # By `moment_dtype` or `momentum_dtype`.
_Class = TypeVar("_Class", bound=type[MasterCodec] | type[BufferCodec])


def register(codec: _Class) -> _Class:
    """A class decorator that offers a codec to users under its `option`.

    A state does not name its codecs. So one whose arrays would look like another's is refused.
    """
    twins: Sequence[str | None] = ()
    if issubclass(codec, MasterCodec):
        if codec.residual_dtype is not None:
            twins = storages_with(codec.residual_dtype)
        if not twins:
            MASTER_CODECS[codec.option] = codec
    elif issubclass(codec, BufferCodec):
        mark = codec.state_class, codec.stored_dtype
        twins = [k for k, x in BUFFER_CODECS.items() if (x.state_class, x.stored_dtype) == mark]
        if not twins:
            BUFFER_CODECS[codec.option] = codec()
    if twins:
        raise TypeError(f"A state could not tell {codec.__name__} from {twins[0]!r}.")
    return codec


def storages() -> list[str | None]:
    """The options for a master, in the order in which errors list them."""
    return sorted(MASTER_CODECS, key=lambda option: (option is None, option))


def storages_with(residual_dtype: np.dtype | None) -> list[str | None]:
    # Compared as text, because NumPy takes None to equal float64.
    return [x for x in storages() if str(MASTER_CODECS[x].residual_dtype) == str(residual_dtype)]


def describe_residual(dtype: np.dtype | None, argument: str) -> str:
    """For an error: the dtype, and the values of `argument` that give it."""
    options = " or ".join(map(repr, storages_with(dtype)))
    return f"{dtype} ({argument}={options})" if options else str(dtype)


def master_codec(argument: str, option: object) -> type[MasterCodec]:
    """The codec that the user asks for by passing `option` as `argument`."""
    if not isinstance(option, str | None) or option not in MASTER_CODECS:
        raise ValueError(f"`{argument}` must be one of {tuple(storages())}; got {option!r}.")
    return MASTER_CODECS[option]


def buffer_codec(
    argument: str, option: object, buffer: str, reason: str = ""
) -> BufferCodec | None:
    """The same for a `buffer`, which is "moments" or "trace". None if the option is None."""
    choices = sorted(name for name, codec in BUFFER_CODECS.items() if buffer in codec.serves)
    found = checks.choice(argument, option, choices, reason)
    return None if found is None else BUFFER_CODECS[found]
