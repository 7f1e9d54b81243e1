"""The *codecs*: the ways to store a master or a buffer. `registry.py` lists them."""

from optax_lamb._store.buffer_codec import WIDE, BufferCodec, NearestBuffers
from optax_lamb._store.master_codec import MasterCodec, decode_master
