"""The pool of pinned host memory that XLA keeps for each GPU, and how large an offloaded run's is.

Left to itself, the pool grows by regions that double in size, and never shrinks. An array cannot
span two regions, so much of them may go unused. A pool that is allocated at once has one region.
"""

import math
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

LIMIT = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"  # For each GPU, in GiB.
AT_ONCE = "XLA_PJRT_GPU_HOST_MEMORY_PREALLOCATE"
GIB = 2**30


def size_for(offloaded: int, scratch: int, on_device: Sequence[int], saved_at_a_time: int) -> int:
    """The bytes that a pool of one region needs, from those of one GPU's arrays.

    The `offloaded` arrays stay in the pool. A step's `scratch` and the copies for a checkpoint are
    there at different times.
    """
    # Orbax copies each array of the device whole, and frees a batch only once it has the next. A
    # third batch may not fit the gap that the first has left.
    saving = min(3 * max(saved_at_a_time, *on_device), sum(on_device))
    # An array of under 1 GiB passes through the pool on its way to the device, and leaves a gap.
    gaps = sum(size for size in on_device if size < GIB)
    # XLA does not split a gap to save less than 128 MiB.
    return offloaded + gaps + max(scratch, saving) + min(offloaded, GIB)


def chosen_size(needed: int) -> int:
    """In GiB. It is the user's own limit, if there is one."""
    least = math.ceil(needed / GIB)
    if (limit := int(os.environ.get(LIMIT, least))) < least:
        raise SystemExit(
            f"The run needs {least} GiB of pinned host memory for each GPU, and {LIMIT} allows "
            f"{limit}. Raise it or unset it, and run the same command again."
        )
    return limit


class NotSetUp(SystemExit):
    """XLA reads the pool's settings only when it starts, and the size is not known until later."""

    def __init__(self, settings: dict[str, str]) -> None:
        self.settings = settings
        self._in_words = " and ".join(f"{name}={value}" for name, value in settings.items())
        super().__init__(f"Set {self._in_words} before JAX starts, and run this again.")

    def start_again(self) -> NoReturn:
        """Replaces this process with the same command, under the right settings."""
        print(f"Starting again with {self._in_words}.", flush=True)
        os.execve(sys.executable, sys.orig_argv, os.environ | self.settings)


def require(size_in_gib: int) -> None:
    settings = {LIMIT: str(size_in_gib), AT_ONCE: "true"}
    if any(os.environ.get(name) != value for name, value in settings.items()):
        raise NotSetUp(settings)
