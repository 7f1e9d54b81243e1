"""The ways to store a master or a buffer."""

from optax_lamb._store.buffers import BufferCodec, FirstBuffer, buffer_codec
from optax_lamb._store.masters import (
    BY_RESIDUAL,
    STORAGES,
    MasterCodec,
    RoundedSteps,
    decode_master,
)
from optax_lamb._store.packed import INSTEAD, PackedMoments, check_packable, pack_nearest, unpack
from optax_lamb._store.skipping import NO_STEP, Skip, old_if_skipped
