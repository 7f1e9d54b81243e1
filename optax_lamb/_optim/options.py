"""How `convert_state` learns the few options of the new optimizer that its state does not show.

The optimizer may lie deep inside wrappers, and `init` takes no extra argument. So its `init` leaves
a note on one of the arrays that it returns, which is kept only while a conversion listens.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from jax import Array

_NOTES: ContextVar[list[tuple[Array, Any]] | None] = ContextVar("notes", default=None)


def leave_note(array: Array, options: Any) -> None:
    if (notes := _NOTES.get()) is not None:
        notes.append((array, options))


@contextlib.contextmanager
def listening() -> Iterator[Callable[[Array], Any]]:
    """Gives a function that returns the options which were left on an array, or None."""
    notes: list[tuple[Array, Any]] = []
    token = _NOTES.set(notes)
    try:
        yield lambda array: next((options for x, options in notes if x is array), None)
    finally:
        _NOTES.reset(token)
