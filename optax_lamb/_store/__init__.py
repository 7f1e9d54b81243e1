"""The codecs: the ways to store a master or a buffer. Importing a codec's file registers it."""

from optax_lamb._store import (
    float_buffers,
    float_residual,
    integer_residuals,
    no_residual,
    packed,
)
from optax_lamb._store.buffer_codec import WIDE, BufferCodec, NearestBuffers
from optax_lamb._store.master_codec import MasterCodec, decode_master
from optax_lamb._store.skipping import NO_STEP, Skip, old_if_skipped
