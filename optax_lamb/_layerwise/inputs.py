"""Checks what `layerwise` is given, and splits the batch."""

from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_lamb._base.arrays import (
    dtype_of,
    is_array,
    is_key,
    is_split_along_layers,
    is_traced,
    is_trainable,
    varying_along,
    varying_axes,
    widen,
)
from optax_lamb._base.leaf_options import as_tuple, is_tracked_axis
from optax_lamb._base.trees import Params, Tree, name_of, with_paths
from optax_lamb._layerwise import keys


def check_params(params: Tree) -> None:
    """Requires `(shared, layers)`, with one depth for all leaves of the layers."""
    if not isinstance(params, tuple) or len(params) != 2 or not jax.tree.leaves(params[1]):
        raise TypeError(
            "`params` must be the tuple `(shared, layers)`, in which each leaf of `layers` is "
            f"stacked on axis 0; got {jax.tree.structure(params)}."
        )
    for name, leaf in Params(params, allow_quantized=True).leaves.items():
        if not is_array(leaf):
            raise TypeError(f"Leaf '{name}' of `params` is no array. Filter it out of the model.")
        # The type of a key does not say where it is, so only `init` can tell, from the array.
        is_real_key = is_key(leaf) and isinstance(leaf, Array) and not is_traced(leaf)
        if is_real_key and leaf.sharding.memory_kind == "pinned_host":
            raise ValueError(
                f"Leaf '{name}' is a PRNG key in host memory, where a jitted step cannot keep it. "
                "Leave the keys on the device, and move only the other leaves."
            )
    (first, stacked), *_ = layers = Params(params[1], allow_quantized=True).leaves.items()
    for name, leaf in layers:
        if not np.shape(leaf) or np.shape(leaf)[:1] != np.shape(stacked)[:1] or not len(leaf):
            other = f", and leaf '{first}' has {np.shape(stacked)}" if name != first else ""
            raise ValueError(
                f"Leaf '{name}' of the layers has shape {np.shape(leaf)}{other}. Stack all of "
                "them to one depth on axis 0, and put any other leaf among the shared ones."
            )
        if is_split_along_layers(leaf):
            raise ValueError(
                f"Leaf '{name}' is split between devices along its layers, so each step would "
                "gather all of them. Split it along another axis."
            )


class MicroBatches:
    """A batch, cut along axis 0. Each micro-batch gets the batch's scalars whole.

    Attributes:
        count: Their number on this device.
        replica_axes: The axes of `pmap` or `shard_map` along which other devices have more of them.
    """

    def __init__(self, batch: Tree, count: int, axis_name: Hashable) -> None:
        self._leaves, self._structure = jax.tree.flatten(batch)
        self.count, self.replica_axes = count, as_tuple(axis_name)
        self._tracked_axes = [axis for axis in self.replica_axes if is_tracked_axis(axis)]
        lengths = {name_of(path): len(x) for path, x in with_paths(batch) if np.ndim(x)}
        for path, x in with_paths(batch):
            if np.shape(x) == (2,) and dtype_of(x) == jnp.uint32 and set(lengths.values()) != {2}:
                raise ValueError(
                    f"Leaf '{name_of(path)}' of the batch looks like a raw PRNG key, which would "
                    "be the same for every layer. Make it with `jax.random.key`. If it is data, "
                    "cast it to int32."
                )
        for name, length in lengths.items():
            if count > 1 and (length % count or len(set(lengths.values())) > 1):
                raise ValueError(
                    f"Leaf '{name}' of the batch has {length} examples, of {lengths} in all. For "
                    f"`micro_batches={count}`, all need one length on axis 0 that it divides."
                )
        # After a reshape, examples that are split between devices would lie along the new axis.
        self._stacked = {
            index: jnp.stack(jnp.split(x, count))
            for index, x in enumerate(self._leaves)
            if count > 1 and np.ndim(x)
        }

    def arguments(self, weights: Tree, index: Array | int) -> tuple[Tree, Tree]:
        """The weights and one micro-batch, both with the keys that belong to that micro-batch."""
        leaves = enumerate(self._leaves)
        own = [self._stacked[i][index] if i in self._stacked else x for i, x in leaves]
        replica = lax.axis_index(self.replica_axes) if self.replica_axes else 0
        arguments = weights, jax.tree.unflatten(self._structure, own)
        return keys.for_micro_batch(arguments, replica * self.count + index)

    def for_each_replica(self, tree: Tree) -> Tree:
        """The same arrays. Under `shard_map`, each replica then has its own gradient of them."""
        return jax.tree.map(lambda x: varying_along(x, self._tracked_axes), tree)

    def mean_over_replicas(self, tree: Tree) -> Tree:
        if not self.replica_axes:
            return tree
        return lax.pmean(self.for_each_replica(jax.tree.map(widen, tree)), self.replica_axes)


def check_replicas(params: Tree, loss: Array, replica_axes: Sequence[Hashable]) -> None:
    """Under `shard_map`, requires that the replicas have the same weights, and will keep them."""
    split = frozenset().union(*map(varying_axes, jax.tree.leaves(params)))
    if axes := split & set(replica_axes):
        raise ValueError(
            f"`params` differ along {tuple(axes)}, over which `axis_name` averages the gradients. "
            "Give every replica the whole model, with `jax.P()` in `in_specs`."
        )
    if axes := varying_axes(loss) - split:
        raise ValueError(
            f"The loss differs between the shards of `shard_map`. Pass `axis_name={tuple(axes)}` "
            "to `layerwise`, to average it and the gradients."
        )


def check_activation(x: Tree) -> Tree:
    """For what `first` returns."""
    if not (leaves := jax.tree.leaves(x)) or not all(map(is_trainable, leaves)):
        raise TypeError(
            f"`first` must return floating-point arrays; got {_types(x)}. Each layer also gets "
            "the batch, so masks and positions can come from there."
        )
    return x


def check_same_type(x: Tree, result: Tree) -> Tree:
    """For what `layer` returns."""
    if _types(x) != _types(result):
        raise TypeError(
            f"`layer` must return `x` with the shapes and dtypes that it came with, {_types(x)}; "
            f"got {_types(result)}. Cast its result, or return that dtype from `first`. To return "
            "`(x, aux)`, pass `has_aux=True`."
        )
    return result


def check_aux(function: str, result: Tree) -> tuple[Tree, Tree]:
    """For what `layer` and `last` return with `has_aux=True`."""
    if not isinstance(result, tuple) or len(result) != 2:
        raise TypeError(
            f"With `has_aux=True`, `{function}` must return a pair; got {_types(result)}. Its "
            "second item may be None."
        )
    return result


def check_loss(loss: Tree) -> tuple[Array, Array | None]:
    """For what `last` returns. Gives the total and its weight, which is None for a plain loss."""
    total, weight = loss if isinstance(loss, tuple) and len(loss) == 2 else (loss, None)
    is_weight = weight is None or (is_array(weight) and not np.ndim(weight))
    if not is_trainable(total) or np.ndim(total) or not is_weight:
        raise TypeError(
            f"`last` must return the loss, as one float or as the scalars `(total, weight)`; got "
            f"{_types(loss)}. To return `(loss, aux)`, pass `has_aux=True`."
        )
    total = widen(total)
    return total, None if weight is None else jnp.asarray(weight, total.dtype)


def _types(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: f"{jnp.result_type(x)}{list(np.shape(x))}", tree)
