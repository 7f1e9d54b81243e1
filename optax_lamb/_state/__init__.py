"""What the arrays of a state mean, in any nesting of optimizers, and the tools that rely on that.

`entries.describe` lists a state's arrays, each with its codec and its role. The other files read,
set, convert and compare states.
"""
