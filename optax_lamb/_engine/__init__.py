"""Turns a `Rule` into an Optax transform.

A *part* owns one piece of the state: `MasterPart` the residuals, `BufferPart` the moments or the
trace, and `RatioPart` the log of trust ratios. It makes that piece, checks and reads it before a
step, and writes it afterwards. `drive` calls the parts, and takes the step in between.
"""
