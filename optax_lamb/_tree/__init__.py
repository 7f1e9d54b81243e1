"""Parameters as named leaves, and the options that have a value for each leaf."""

from optax_lamb._tree.params import Params
from optax_lamb._tree.paths import Path, Tree
