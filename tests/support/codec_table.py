"""Every way to store a master or a buffer, by its option. A new codec is one more row.

`error` is how far a stored value may be off, as a share of the largest value in its leaf.
"""

from typing import NamedTuple


class MasterRow(NamedTuple):
    residual_bytes: int
    error: float


class BufferRow(NamedTuple):
    moment_bytes: int | None  # For both moments. None if it cannot hold them.
    trace_bytes: int | None
    error: float


MASTERS = {
    "float32": MasterRow(4, 0),
    "split": MasterRow(2, 0),
    "split8": MasterRow(1, 2**-16),
    "stochastic": MasterRow(0, 2**-8),
    None: MasterRow(0, 2**-8),
}
BUFFERS = {
    "float32": BufferRow(8, 4, 0),
    "bfloat16": BufferRow(4, 2, 2**-8),
    "float16": BufferRow(None, 2, 2**-11),
    "packed2": BufferRow(2, None, 2**-2),
}
MOMENTS = [option for option, row in BUFFERS.items() if row.moment_bytes]
TRACES = [option for option, row in BUFFERS.items() if row.trace_bytes]
