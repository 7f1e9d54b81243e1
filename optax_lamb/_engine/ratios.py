"""The part that says which leaves have a trust ratio, and owns the log of those ratios."""

import hashlib
from collections.abc import Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_lamb._base import checks, leaf_options
from optax_lamb._base.leaf_options import Layout, PerLeaf
from optax_lamb._base.trees import Params
from optax_lamb._format import TrustRatioState
from optax_lamb._math.array_types import sharded_like
from optax_lamb._step.orders import TreeResult
from optax_lamb._tree.paths import Tree


def leaf_ids(names: list[str]) -> np.ndarray:
    """A 64-bit hash of each name, as two uint32. A state can hold those, but no text."""
    digests = (hashlib.blake2b(name.encode(), digest_size=8).digest() for name in names)
    return np.frombuffer(b"".join(digests), "<u4").reshape(-1, 2)


class RatioPart(NamedTuple):
    """Owns a `TrustRatioState`."""

    layer_axes: PerLeaf
    axis_name: PerLeaf
    mask: PerLeaf  # False where the ratio is 1.
    mask_argument: str = "mask"  # The name that the user knows `mask` by.
    always_adapt: bool = True  # False gives a ratio only to the leaves that decay.

    def init(self, tree: Params) -> TrustRatioState:
        leaf_options.mask(tree, self.mask, self.mask_argument)  # To refuse a bad mask early.
        shapes = _layer_shapes(leaf_options.layouts(tree, self.layer_axes, ()))
        layer_ratios: Tree = {name: jnp.ones(shape, jnp.float32) for name, shape in shapes.items()}
        if self.layer_axes is not None and not tree.leaves:
            # `optax.tree.map_params` calls `init` on a tree with no leaves, and needs the result to
            # be a prefix of the real state. A single array is a prefix of any dictionary.
            layer_ratios = jnp.ones((), jnp.float32)
        ids = jnp.asarray(leaf_ids(_entry_names(tree)))
        return TrustRatioState(jnp.ones(len(ids), jnp.float32), ids, layer_ratios)

    def read(self, tree: Params, state: Tree, decaying: Collection[str]) -> dict[str, Layout]:
        """Checks the state, and returns the layouts of the leaves that get a ratio."""
        checks.state(state, TrustRatioState)
        layouts = leaf_options.layouts(tree, self.layer_axes, self.axis_name)
        kept = {name: x.shape for name, x in state.layer_ratios.items()} if tree.leaves else {}
        if kept != _layer_shapes(layouts) or len(state.ratios) - 1 != len(layouts):
            raise ValueError(
                f"The state logs {len(state.ratios) - 1} leaves with layers {kept}, but there are "
                f"{len(layouts)} with layers {_layer_shapes(layouts)}. Call `init` on these "
                "parameters, with the same `layer_axes`."
            )
        mask = leaf_options.mask(tree, self.mask, self.mask_argument)
        return {
            k: x for k, x in layouts.items() if mask[k] and (self.always_adapt or k in decaying)
        }

    def write(self, tree: Params, state: Tree, results: TreeResult) -> TrustRatioState:
        """Logs this step's ratios. A leaf that stepped with none logs 1, and others keep theirs."""
        ratios, layer_ratios = _flat_log(tree, state, results), _layer_log(state, results)
        return TrustRatioState(ratios, state.leaf_ids, layer_ratios)


def _flat_log(tree: Params, state: TrustRatioState, results: TreeResult) -> Array:
    """The new `ratios`, picked by a single gather from a pool of the old ones and the groups'."""
    names, pool = _entry_names(tree), [state.ratios]
    place_in_pool = {name: place for place, name in enumerate(names)}
    place_in_pool |= dict.fromkeys(results.leaves, 0)  # The constant 1.
    for group, ratios in results.measures.items():
        if ratios.ndim == 1:
            start = sum(map(len, pool))
            place_in_pool |= {name: place for place, name in enumerate(group, start)}
            pool.append(ratios.astype(jnp.float32))
    return jnp.concatenate(pool)[np.array([place_in_pool[name] for name in names])]


def _layer_log(state: TrustRatioState, results: TreeResult) -> Tree:
    """The new `layer_ratios`."""
    log = jax.tree.map(lambda x: x, state.layer_ratios)  # A copy, whatever its container is.
    for name in results.leaves:
        if name in log:
            log[name] = jnp.ones_like(log[name])
    for group, ratios in results.measures.items():
        if ratios.ndim > 1:
            for name, ratio in zip(group, ratios.astype(jnp.float32), strict=True):
                log[name] = sharded_like(ratio, log[name])
    return log


def _entry_names(tree: Params) -> list[str]:
    """The name of each entry of `ratios`. The constant 1 has the empty name."""
    return ["", *sorted(tree.floats)]


def _layer_shapes(layouts: dict[str, Layout]) -> dict[str, tuple[int, ...]]:
    """The shape of the ratios of each leaf that has layers."""
    return {k: tuple(x.shape[a] for a in x.layer_axes) for k, x in layouts.items() if x.layer_axes}
