"""Cuts the batch into micro-batches, and traces the loss of one."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_lamb._analysis.programs import Inputs, is_input
from optax_lamb._base.arrays import (
    is_array,
    is_complex,
    is_key,
    is_trainable,
    on_device,
    varying_along,
    varying_axes,
    widen,
)
from optax_lamb._base.leaf_options import as_tuple, is_tracked_axis
from optax_lamb._base.trees import Tree, name_of, with_paths
from optax_lamb._layerwise import keys
from optax_lamb._layerwise.operations import Value
from optax_lamb._layerwise.program import Program

Values = dict[Value, Array]  # Data is stacked on a new axis 0, with one row for each micro-batch.


class MicroBatches:
    """The arguments of a loss, for all the micro-batches of one device.

    Attributes:
        count: Their number, which is 1 if the user has asked for none.
        replica_axes: The axes of `pmap` or `shard_map` along which other devices have more of them.
        values: The arrays among the arguments.
    """

    def __init__(
        self, params: Tree, batch: Tree, args: Tree, count: int | None, axis_name: Hashable
    ) -> None:
        self.count, self.replica_axes = int(count or 1), as_tuple(axis_name)
        self._tracked_axes = [axis for axis in self.replica_axes if is_tracked_axis(axis)]
        _check_lengths(batch, self.count)
        self._params, self._inputs = params, Inputs((params, batch, args))
        self._paths = self._inputs.paths()
        self.values: Values = dict(enumerate(self._inputs.arrays))
        self._data = set()
        for value, x in self.values.items():
            is_in_batch = self._paths[value][0] == "1"
            if is_in_batch and np.ndim(x):
                # After a reshape, examples that are split between devices would lie along axis 0.
                rows = jnp.split(on_device(x), self.count)
            elif is_key(x) and (count or self.replica_axes):
                replica = lax.axis_index(self.replica_axes) if self.replica_axes else 0
                indices = replica * self.count + jnp.arange(self.count)
                rows = jax.vmap(keys.folded, (None, 0))(x, indices)
            elif is_in_batch or is_key(x):
                rows = [on_device(x)] * self.count
            else:
                continue
            self._data.add(value)
            self.values[value] = self.for_each_replica(jnp.stack(rows))

    def trace(self, loss_fn: Callable[..., Any], has_aux: bool) -> tuple[Program, Any]:
        """The program of one micro-batch, and the structure of its aux."""
        found: list[Any] = []

        def flat_loss(*arrays: Array) -> tuple[Array, Tree]:
            params, batch, args = self._inputs.tree_with(arrays)
            loss, aux = _checked_result(loss_fn(params, batch, *args), has_aux)
            self._check_replicas(loss)
            return self.for_each_replica(widen(loss)), aux

        def trace_with_types(values: Values) -> None:
            arrays = [x[0] if value in self._data else x for value, x in values.items()]
            arrays = self.for_each_replica([on_device(x) for x in arrays])
            found.extend(jax.make_jaxpr(flat_loss, return_shape=True)(*arrays))

        with jax.disable_jit(False):  # That would unroll the scans.
            jax.eval_shape(trace_with_types, self.values)
        traced, (_, aux) = found
        param_count = sum(path[0] == "0" for path in self._paths)
        # Within the parameters, the batch, or one of the further arguments.
        paths = [path[2:] if path[0] == "2" else path[1:] for path in self._paths]
        program = Program(traced, paths, param_count, self._data)
        return program, jax.tree.structure(aux)

    def loss_factors(self, weight_fn: Callable[[Tree], Any] | None) -> Array | None:
        """Each micro-batch's weight, divided by the mean weight. None if all count the same."""
        if weight_fn is None:
            return None

        def of_micro_batch(data: Values) -> Array:
            _, batch, _ = self._inputs.tree_with((self.values | data).values())
            weight = weight_fn(batch)
            if not is_array(weight) or np.ndim(weight):
                raise TypeError(f"`weight_fn` must return one number; got {_types(weight)}.")
            return jnp.asarray(weight, float)

        data = {value: self.values[value] for value in self._data}
        weights = lax.map(lambda x: of_micro_batch(x[0]), (data, jnp.arange(self.count)))
        return weights / self.mean_over_replicas(weights.mean())

    def for_each_replica(self, tree: Tree) -> Tree:
        """The same arrays. Under `shard_map`, each replica then has its own gradient of them."""
        return jax.tree.map(lambda x: varying_along(x, self._tracked_axes), tree)

    def mean_over_replicas(self, tree: Tree) -> Tree:
        if not self.replica_axes:
            return tree
        return lax.pmean(self.for_each_replica(jax.tree.map(widen, tree)), self.replica_axes)

    def _check_replicas(self, loss: Array) -> None:
        """Under `shard_map`, requires that the replicas have the same weights, and keep them."""
        params = jax.tree.leaves(self._params)
        split = frozenset[Hashable]().union(*map(varying_axes, params))
        # If the loss differs along an axis too, its shards are separate models.
        if axes := split - (varying_axes(loss) - set(self.replica_axes)):
            raise ValueError(
                f"`params` differ along {tuple(axes)}, though the shards train one model. Give "
                "every replica the whole model, with `jax.P()` in `in_specs`, or shard it under "
                "`jit`."
            )
        if axes := varying_axes(loss) - split - set(self.replica_axes):
            raise ValueError(
                "The loss differs between the shards of `shard_map`. Pass "
                f"`axis_name={tuple(axes)}` to `layerwise`, to average it and the gradients."
            )


def trace_shapes(
    loss_fn: Callable[..., Any],
    has_aux: bool,
    arguments: tuple[Tree, Tree, Tree],
    count: int | None,
    axis_name: Hashable,
) -> Program:
    """`MicroBatches.trace`, for arguments that may be shapes, and axes that may not be bound."""
    given, programs = Inputs(arguments), []

    def with_tracers(*arrays: Array) -> None:
        params, batch, args = given.tree_with(arrays)
        batches = MicroBatches(params, batch, args, count, axis_name)
        programs.append(batches.trace(loss_fn, has_aux)[0])

    unbound = [(axis, 1) for axis in as_tuple(axis_name) if not _is_bound(axis)]
    jax.make_jaxpr(with_tracers, axis_env=unbound)(*given.arrays)
    return programs[0]


def _is_bound(axis: Hashable) -> bool:
    try:
        return bool(lax.axis_size(axis))
    except NameError:
        return False


def _check_lengths(batch: Tree, count: int) -> None:
    lengths = {name_of(path): len(x) for path, x in with_paths(batch) if is_input(x) and x.ndim}
    for name, length in lengths.items():
        if count > 1 and (length % count or len(set(lengths.values())) > 1):
            raise ValueError(
                f"Leaf '{name}' of the batch has {length} examples, of {lengths} in all. For "
                f"`micro_batches={count}`, all need one length on axis 0 that it divides. Pass an "
                "array that must stay whole as a further argument, and make keys with "
                "`jax.random.key`."
            )


def _checked_result(result: Any, has_aux: bool) -> tuple[Array, Tree]:
    if has_aux and (not isinstance(result, tuple | list) or len(result) != 2):
        raise TypeError(f"With `has_aux=True`, `loss_fn` must return a pair; got {_types(result)}.")
    loss, aux = result if has_aux else (result, None)
    if not is_trainable(loss) or is_complex(loss) or np.ndim(loss):
        raise TypeError(
            f"`loss_fn` must return the loss as one real float; got {_types(loss)}. To return "
            "`(loss, aux)`, pass `has_aux=True`. To weigh the micro-batches, pass `weight_fn`."
        )
    return loss, aux


def _types(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: jax.typeof(x).str_short() if is_input(x) else repr(x), tree)
