"""The part that owns the residuals, which make masters of the half-precision parameters."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import DTypeLike

from optax_lamb._backend import TreeResult
from optax_lamb._backend.fusion import zeros_like
from optax_lamb._engine import dither
from optax_lamb._engine.options import CarriesOptions
from optax_lamb._engine.step import StoredMasters
from optax_lamb._math.randomness import Key, step_seed
from optax_lamb._store import MasterCodec, registry
from optax_lamb._tree import Params, Tree, checks, empty_variables, is_half


class _MasterWeightsFields(NamedTuple):
    residual: Tree
    rounding_step: Array
    inner_state: Tree


class MasterWeightsState(_MasterWeightsFields, CarriesOptions):
    """The state of `with_master_weights`, and so of `lamb`, `adamw` and `momentum_sgd`.

    Attributes:
        residual: Shaped like the parameters. float32: `master - param`. int16 (`"split"`): the
            same in float32 steps, positive away from zero. int8 (`"split8"`): the same in 256ths of
            the gap between 16-bit values. None: the leaf has no master.
        rounding_step: int32. The number of steps taken, which seeds stochastic rounding.
        inner_state: The state of the inner optimizer.

    >>> params = {"half": jnp.ones(2, jnp.bfloat16), "full": jnp.ones(2)}
    >>> optax_lamb.lamb(1e-3).init(params).residual
    {'full': None, 'half': Array([0., 0.], dtype=float32)}
    """


class MasterOptions(NamedTuple):
    """The options of a `MasterPart`, with their defaults."""

    argument: str  # The name that the user knows `storage` by.
    storage: str | None = "float32"
    update_dtype: str | None = None
    dither: bool = False


class MasterPart:
    """Owns a `MasterWeightsState`, which holds the rest of the optimizer's state inside it."""

    def __init__(
        self,
        storage: str | None,
        update_dtype: DTypeLike | None,
        key: Key,
        dithers: bool,
        argument: str = "master_weights",
    ) -> None:
        dtype = checks.dtype("update_dtype", update_dtype)
        self.codec = registry.master_codec(argument, storage, dtype)
        self._key, dithers = checks.key(key), checks.boolean("dither", dithers)
        if dithers:
            dither.check_storage(self.codec, argument)
        dtype_name = None if dtype is None else dtype.name
        self.options = MasterOptions(argument, storage, dtype_name, dithers)

    def first_residuals(self, tree: Params) -> dict[str, Array]:
        if self.options.dither:
            return dither.random_residuals(self.codec, tree, self._key)
        dtypes = {name: self._residual_dtype(x) for name, x in tree.floats.items()}
        return {k: zeros_like(tree.floats[k], x) for k, x in dtypes.items() if x is not None}

    def init(
        self, tree: Params, inner_state: Tree, residuals: dict[str, Array] | None = None
    ) -> MasterWeightsState:
        """A caller that has needed the `first_residuals` already passes them in."""
        residuals = self.first_residuals(tree) if residuals is None else residuals
        field = empty_variables.fit_for_caller(tree.unflatten(residuals))
        return MasterWeightsState(field, jnp.zeros((), jnp.int32), inner_state).carrying(
            self.options
        )

    def read(self, tree: Params, state: Tree) -> tuple[StoredMasters, Tree]:
        """The masters, and the inner state."""
        checks.state(state, MasterWeightsState)
        describe = functools.partial(registry.describe_residual, argument=self.options.argument)
        residuals = tree.read_field(state.residual, "residual", self._residual_dtype, describe)
        seed = step_seed(self._key, state.rounding_step) if self.codec.is_random else None
        return StoredMasters(self.codec, residuals, seed), state.inner_state

    def write(self, tree: Params, state: Tree, results: TreeResult, inner_state: Tree) -> Tree:
        residuals = {name: x.residual for name, x in results.leaves.items()}
        field = tree.write_field(state.residual, residuals)
        return MasterWeightsState(field, optax.safe_increment(state.rounding_step), inner_state)

    def _residual_dtype(self, param: Array) -> np.dtype | None:
        return self.codec.residual_dtype if is_half(param) else None


class NoMasterState(NamedTuple):
    """Stands in for a `MasterPart` in a transform whose whole state is its inner state.

    Its updates go through `codec`, which must need no residual and no seed. Without one, they stay
    in full precision, for another transform to go on with.
    """

    codec: MasterCodec | None = None

    def init(self, tree: Params, inner_state: Tree) -> Tree:
        return inner_state

    def read(self, tree: Params, state: Tree) -> tuple[StoredMasters, Tree]:
        return StoredMasters(self.codec, {}), state

    def write(self, tree: Params, state: Tree, results: TreeResult, inner_state: Tree) -> Tree:
        return inner_state
