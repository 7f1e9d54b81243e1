"""The *codecs*: the ways to store a master or a buffer. `registry.py` lists them."""
