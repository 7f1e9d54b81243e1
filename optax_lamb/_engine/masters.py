"""The part that owns the residuals, which make masters of the half-precision parameters."""

import functools
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import DTypeLike

from optax_lamb._backend import TreeResult
from optax_lamb._backend.fusion import widen_exactly, zeros_like
from optax_lamb._engine import callers
from optax_lamb._engine.options import CarriesOptions
from optax_lamb._engine.step import StoredMasters
from optax_lamb._math.randomness import Key, position_bits, step_seed
from optax_lamb._store import MasterCodec, registry
from optax_lamb._tree import Params, Tree, checks, dtype_of, empty_variables, is_half
from optax_lamb._tree.paths import is_absent, with_paths
from optax_lamb._tree.placement import on_device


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
    dither: bool = True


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
        self._key, dithers = checks.key(key), checks.boolean("dither", dithers)
        self.codec = registry.master_codec(argument, storage)(dtype, dithers)
        dtype_name = None if dtype is None else dtype.name
        self.options = MasterOptions(argument, storage, dtype_name, dithers)

    def first_residuals(self, tree: Params) -> dict[str, Array]:
        half = {name: x for name, x in tree.floats.items() if is_half(x)}
        if (dtype := self.codec.residual_dtype) is None:
            return {}
        if not (self.codec.dithers and self.codec.dithers_at_start):
            return {name: zeros_like(x, dtype) for name, x in half.items()}
        shapes = {k: jnp.zeros_like(x) for k, x in half.items() if type(x) is jax.ShapeDtypeStruct}
        return {k: _dithered_start(self.codec, on_device(x)) for k, x in (half | shapes).items()}

    def init(
        self, tree: Params, inner_state: Tree, residuals: dict[str, Array] | None = None
    ) -> MasterWeightsState:
        """A caller that has needed the `first_residuals` already passes them in."""
        callers.refuse_hidden_leaves(tree)
        residuals = self.first_residuals(tree) if residuals is None else residuals
        field = empty_variables.fit_for_caller(tree.unflatten(residuals))
        return MasterWeightsState(field, jnp.zeros((), jnp.int32), inner_state).carrying(
            self.options
        )

    def read(self, tree: Params, state: Tree) -> tuple[StoredMasters, Tree]:
        """The masters, and the inner state. It raises if a step of theirs would be lost."""
        checks.state(state, MasterWeightsState)
        callers.refuse_lost_steps(tree)
        _refuse_widened_leaves(tree, state.residual)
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


def _refuse_widened_leaves(tree: Params, residuals: Tree) -> None:
    """Only a half-precision leaf gets a residual, so any other that has one has changed."""
    kept = {path for path, x in with_paths(residuals) if not is_absent(x) and np.size(x)}
    for name, param in tree.floats.items():
        if tree.paths[name] in kept and not is_half(param):
            raise ValueError(
                f"Leaf '{name}' is {dtype_of(param)}, but its dtype had 16 bits when the state was "
                "made. To load float32 weights into a 16-bit model, use `set_master_params`. To "
                "train them in float32, call `init` on them, or `convert_state` with `param_dtype`."
            )


def warn_of_missing_masters(transform: str, tree: Params) -> None:
    """For the `init` of a transform whose own result is right, but which keeps no masters."""
    if half := [name for name, x in tree.floats.items() if is_half(x)]:
        warnings.warn(
            f"`{transform}` keeps no master for leaf '{half[0]}', whose small steps are lost "
            f"unless another transform keeps one. {callers.WRAP_THE_CHAIN}",
            stacklevel=3,
        )


@functools.partial(jax.jit, static_argnums=0)
def _dithered_start(codec: MasterCodec, param: Array) -> Array:
    # The zeros give the noise, and so the residual, the sharding of the parameter.
    noise = zeros_like(param, jnp.dtype(jnp.uint32)) + position_bits(param.shape)
    return codec.start(widen_exactly(param), noise, param.dtype)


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
