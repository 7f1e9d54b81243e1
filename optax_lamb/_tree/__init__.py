"""Parameters as named leaves, and the checks of what users pass."""

from optax_lamb._tree.dtypes import dtype_of, is_complex, is_half, is_trainable
from optax_lamb._tree.leaf import Layout, Leaf, Record, static
from optax_lamb._tree.params import Params
from optax_lamb._tree.paths import Path, Tree
