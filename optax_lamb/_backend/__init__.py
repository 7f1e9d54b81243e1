"""Takes leaves through a step in the order of work that suits each platform.

`plain.py` is the specification. `cpu.py` and `accelerator.py` compute the same, up to the rounding
of float32 sums, in an order that XLA compiles to a faster program.
"""

from optax_lamb._backend.orders import run
from optax_lamb._backend.task import LeafResult, Task, TreeResult
