"""Lets the caller of `init` hear of an optimizer's options, which its state does not show.

`convert_state` must know the new optimizer's learning rate and its bounds on the loss scale, and
`with_master_weights` what storage its inner optimizer was given. That optimizer may lie deep inside
Optax's wrappers, which pass nothing out but its state. So its `init` *announces* the options.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import NamedTuple

from jax import Array

from optax_lamb._base.formulas import Scalar


class MasterOptions(NamedTuple):
    """The options of a `MasterManager`, with their defaults."""

    argument: str  # The name that the user knows `storage` by.
    storage: str | None = "float32"
    update_dtype: str | None = None
    dither: bool = True

    def chosen(self) -> dict[str, object]:
        """Those that differ from their defaults, by their names in `with_master_weights`."""
        defaults = self._field_defaults.items()
        return {name: x for name, default in defaults if (x := getattr(self, name)) != default}


class SgdOptions(NamedTuple):
    """What `convert_state` must know to fill a `MomentumSgdState`."""

    learning_rate: Scalar | Callable[[Array], Scalar]
    lr_in_momentum: bool
    is_scheduled: bool  # Whether the learning rate or the decay depends on the count.


class ScaleBounds(NamedTuple):
    """What `convert_state` must know to fill a `LossScaleState`."""

    lowest: Scalar
    highest: Scalar


Options = MasterOptions | SgdOptions | ScaleBounds
_Heard = list[tuple[Array, Options]]
_LISTENERS: ContextVar[tuple[_Heard, ...]] = ContextVar("listeners", default=())


def announce(scalar: Array, options: Options) -> None:
    """`scalar` is a new array of the state that `init` will return. Its identity links the
    options to their sub-state.
    """
    for heard in _LISTENERS.get():
        heard.append((scalar, options))


@contextlib.contextmanager
def listening() -> Iterator[_Heard]:
    """Gives a list of all that is announced within the block. A jitted `init` may stay silent."""
    heard: _Heard = []
    token = _LISTENERS.set((*_LISTENERS.get(), heard))
    try:
        yield heard
    finally:
        _LISTENERS.reset(token)
