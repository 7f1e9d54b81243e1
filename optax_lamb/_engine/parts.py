"""The parts that own the arrays of a state that are shaped like the parameters."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import DTypeLike

from optax_lamb._analysis import refusals
from optax_lamb._base import checks
from optax_lamb._base.randomness import Dice, Key, position_bits, step_seed
from optax_lamb._base.trees import Params
from optax_lamb._base.xla_hints import widen_exactly, zeros_like
from optax_lamb._format import MasterWeightsState
from optax_lamb._math.array_types import dtype_of, is_half, on_device
from optax_lamb._state.options import MasterOptions, announce
from optax_lamb._step.orders import TreeResult
from optax_lamb._storage import registry
from optax_lamb._storage.buffers import BufferCodec
from optax_lamb._storage.masters import MasterCodec
from optax_lamb._tree.paths import Tree, is_absent, with_paths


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
        self.codec = checks.master_codec(argument, storage)(dtype, dithers)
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
        refusals.refuse_hidden_leaves(tree, self.options)
        residuals = self.first_residuals(tree) if residuals is None else residuals
        state = MasterWeightsState(tree.new_field(residuals), jnp.zeros((), jnp.int32), inner_state)
        announce(state.rounding_step, self.options)
        return state

    def read(self, tree: Params, state: Tree) -> tuple[dict[str, Array], Array | None]:
        """The residuals and this step's seed, if it needs one. Raises if the step would be lost."""
        checks.state(state, MasterWeightsState)
        refusals.refuse_lost_steps(tree, self.options)
        _refuse_widened_leaves(tree, state.residual)
        describe = functools.partial(registry.describe_residual, argument=self.options.argument)
        residuals = tree.read_field(state.residual, "residual", self._residual_dtype, describe)
        seed = step_seed(self._key, state.rounding_step) if self.codec.is_random else None
        return residuals, seed

    def write(self, tree: Params, state: Tree, results: TreeResult, inner_state: Tree) -> Tree:
        residuals = {name: x.residual for name, x in results.leaves.items()}
        field = tree.write_field(state.residual, residuals)
        return MasterWeightsState(field, optax.safe_increment(state.rounding_step), inner_state)

    def _residual_dtype(self, param: Array) -> np.dtype | None:
        return self.codec.residual_dtype if is_half(param) else None


def _refuse_widened_leaves(tree: Params, residuals: Tree) -> None:
    """Only a half-precision leaf gets a residual, so any other that has one has changed."""
    kept = {path for path, x in with_paths(residuals) if not is_absent(x)}
    for name, param in tree.floats.items():
        if tree.paths[name] in kept and not is_half(param):
            raise ValueError(
                f"Leaf '{name}' is {dtype_of(param)}, but its dtype had 16 bits when the state was "
                "made. To load float32 weights into a 16-bit model, use `set_master_params`. To "
                "train them in float32, call `init` on them, or `convert_state` with `param_dtype`."
            )


@functools.partial(jax.jit, static_argnums=0)
def _dithered_start(codec: MasterCodec, param: Array) -> Array:
    # The zeros give the noise, and so the residual, the sharding of the parameter.
    noise = zeros_like(param, jnp.dtype(jnp.uint32)) + position_bits(param.shape)
    return codec.start(widen_exactly(param), noise, param.dtype)


@dataclasses.dataclass(frozen=True)
class BufferPart:
    """Owns a named tuple of a `count` and then some fields that are shaped like the parameters."""

    state_class: Any
    codec: BufferCodec
    key: Key
    check_leaf: Callable[[str, Array], None] | None = None  # Raises for one that it cannot serve.

    def init(self, tree: Params) -> Tree:
        self._check_leaves(tree)
        fields = (
            tree.new_field({name: zeros_like(x, dtype_for(x)) for name, x in tree.floats.items()})
            for dtype_for in self._dtypes_by_field().values()
        )
        return self.state_class(jnp.zeros((), jnp.int32), *fields)

    def read(self, tree: Params, state: Tree) -> tuple[dict[str, dict[str, Array]], Dice | None]:
        """The buffers by field and then by leaf, and this step's dice, if it needs any."""
        checks.state(state, self.state_class)
        self._check_leaves(tree)
        fields = {
            field: tree.read_field(getattr(state, field), field, dtype_for)
            for field, dtype_for in self._dtypes_by_field().items()
        }
        if not self.codec.is_random:
            return fields, None
        return fields, Dice.for_step(self.key, state.count, self.codec.steps_per_seed)

    def write(self, tree: Params, state: Tree, results: TreeResult) -> Tree:
        fields = (
            tree.write_field(old, {name: x.buffers[i] for name, x in results.leaves.items()})
            for i, old in enumerate(state[1:])
        )
        return self.state_class(optax.safe_increment(state.count), *fields)

    def _check_leaves(self, tree: Params) -> None:
        if self.check_leaf:
            for name, param in tree.floats.items():
                self.check_leaf(name, param)

    def _dtypes_by_field(self) -> dict[str, Callable[[Array], np.dtype]]:
        """For each field but `count`, a function from a parameter to its dtype in that field."""

        def dtype_for(index: int, param: Array) -> np.dtype:
            return self.codec.for_param(param).dtype_for(param, index)

        fields = enumerate(self.state_class._fields[1:])
        return {field: functools.partial(dtype_for, index) for index, field in fields}
