"""Takes leaves through one step of a `Rule`.

`stages.py` puts the codecs around the rule's methods. An *order of work* then calls those stages on
each leaf. The plain one, in `orders.py`, is the specification. `cpu.py` and `accelerator.py`
compute the same, up to the rounding of float32 sums, in an order that compiles to a faster program.
"""
