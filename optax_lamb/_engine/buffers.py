"""The part that owns an optimizer's count and buffers."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from optax_lamb._backend import TreeResult
from optax_lamb._backend.fusion import zeros_like
from optax_lamb._engine.options import CarriesOptions
from optax_lamb._engine.step import StoredBuffers
from optax_lamb._math.randomness import Dice, Key
from optax_lamb._store import BufferCodec
from optax_lamb._tree import Params, Tree, checks, empty_variables


@dataclasses.dataclass(frozen=True)
class BufferPart:
    """Owns a named tuple of a `count` and then some fields that are shaped like the parameters."""

    state_class: Any
    codec: BufferCodec
    key: Key
    check_leaf: Callable[[str, Array], None] | None = None  # Raises for one that it cannot serve.
    seeds_from_one: bool = False  # Whether the first step's noise is that of step 1, or of step 0.
    options: object = None  # For a state class that `CarriesOptions`.

    def init(self, tree: Params) -> Tree:
        self._check_leaves(tree)
        fields = (
            {name: zeros_like(x, dtype_for(x)) for name, x in tree.floats.items()}
            for dtype_for in self._dtypes_by_field().values()
        )
        fields = (empty_variables.fit_for_caller(tree.unflatten(x)) for x in fields)
        state = self.state_class(jnp.zeros((), jnp.int32), *fields)
        return state.carrying(self.options) if isinstance(state, CarriesOptions) else state

    def read(self, tree: Params, state: Tree) -> StoredBuffers:
        checks.state(state, self.state_class)
        self._check_leaves(tree)
        fields = {
            field: tree.read_field(getattr(state, field), field, dtype_for)
            for field, dtype_for in self._dtypes_by_field().items()
        }
        if not self.codec.is_random:
            return StoredBuffers(self.codec, fields)
        number = optax.safe_increment(state.count) if self.seeds_from_one else state.count
        dice = Dice.for_step(self.key, number, self.codec.steps_per_seed)
        return StoredBuffers(self.codec, fields, dice)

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
