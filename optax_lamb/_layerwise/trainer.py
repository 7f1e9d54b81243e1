"""The public function, and the order of a step's work."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from optax_lamb._analysis.dependence import check_optimizer
from optax_lamb._base import checks
from optax_lamb._base.arrays import in_memory_of, on_device
from optax_lamb._base.formulas import Scalar, shrink_factor
from optax_lamb._base.trees import Params, Path, Tree, refilled
from optax_lamb._base.xla_hints import opaque
from optax_lamb._clipping import rescaled
from optax_lamb._format import LayerwiseState
from optax_lamb._layerwise import inputs, keys
from optax_lamb._layerwise.optimizer import LayerOptimizer
from optax_lamb._layerwise.passes import Grads, Passes
from optax_lamb._layerwise.streaming import UNCHANGED, Arrays, Turn, require_sound_jax, scan_layers
from optax_lamb._step.schedules import plain_norm


class Report(NamedTuple):
    loss: Array
    grad_norm: Array  # Over all trained leaves, before any clipping.
    skipped: Array  # Whether the loss or that norm was not finite.
    layer_aux: Tree  # Stacked as `[layer, micro-batch, ...]`. None without `has_aux`.
    last_aux: Tree  # Stacked as `[micro-batch, ...]`. None without `has_aux`.


class Trainer(NamedTuple):
    init: Callable[[Tree], LayerwiseState]
    step: Callable[..., tuple[Tree, LayerwiseState, Report]]


def layerwise(
    tx: optax.GradientTransformation,
    first: Callable[[Tree, Tree], Tree],
    layer: Callable[[Tree, Tree, Tree], Tree],
    last: Callable[[Tree, Tree, Tree], Tree],
    *,
    micro_batches: int = 1,
    max_norm: Scalar | None = None,
    has_aux: bool = False,
    axis_name: Hashable = None,
    offload: bool = False,
) -> Trainer:
    """Trains stacked layers without ever holding all their gradients. The model is:

        shared, layers = params          # Each leaf of `layers` is stacked on axis 0.
        x = first(shared, batch)
        for weights in layers: x = layer(weights, x, batch)
        total, weight = last(shared, x, batch)
        loss = sum(totals) / sum(weights)        # Over all micro-batches.

    The forward pass keeps only each layer's input. The backward pass computes one layer again,
    takes its gradient, and steps it in place. Jit the step, and donate `params` and `state`.

    Each layer and micro-batch gets its own version of any `jax.random.key` in the batch or among
    the parameters. `first` and `last` get the same one. A key among the parameters comes back
    advanced, so that the next step draws new numbers.

    A step is skipped if the loss or the gradients' norm is not finite: the parameters and the state
    keep their values. Without `max_norm` the norm is not known in advance. So if only a gradient is
    not finite, the layers above it have already taken their step, from finite gradients.

    Args:
        tx: The optimizer. It sees one layer at a time, so LAMB gives each its own ratio. It is
            refused if it needs all gradients at once, as a global clip and loss scaling do, or if
            it keeps no masters for 16-bit leaves.
        first: The embedding. `x` is an array of floats, or a tree of them.
        layer: One layer. It returns `x` with the same shapes and dtypes.
        last: The head and the loss. It may use the same shared leaves as `first`. It returns
            `(total, weight)`, such as the summed loss and the number of real tokens. A single
            float is a total with a weight of 1.
        micro_batches: Splits the batch on axis 0 into so many micro-batches, which go through each
            layer in turn. Their gradients are summed in float32.
        max_norm: Clips the norm of all gradients together to this, or None. That takes a second
            backward pass, and so about 1.75 times as long. Leaves that `tx` freezes do not count.
        has_aux: If True, `layer` returns `(x, aux)` and `last` returns `(loss, aux)`, as for
            `jax.grad`. The report has them as `layer_aux` and `last_aux`.
        axis_name: The axes of `pmap` or `shard_map` (a name or a tuple) along which replicas of the
            model have different batches. They take one step together, as micro-batches do.
        offload: If True, `init` builds the layers' state in the host's memory, and the layers'
            inputs wait there for the backward pass. To stream the weights too, put `layers` in
            that memory yourself. A step leaves every array in the memory where it found it, and
            brings only the layers that it is about to use to the device.

    Returns:
        A trainer with `init(params)`, which gives a `LayerwiseState`, and `step(params, state,
        batch, **extra_args)`, which gives `params, state, report`. The extra arguments go to
        `tx.update`. The report has `loss`, `grad_norm`, `skipped`, `layer_aux`, which is stacked as
        `[layer, micro-batch, ...]`, and `last_aux`, which is stacked as `[micro-batch, ...]`.

    Examples:
        >>> trainer = optax_lamb.layerwise(
        ...     optax_lamb.momentum_sgd(0.25),
        ...     first=lambda shared, batch: shared * batch,
        ...     layer=lambda weights, x, batch: weights * x,
        ...     last=lambda shared, x, batch: (x.sum(), x.size),
        ... )
        >>> params = jnp.ones((), jnp.bfloat16), jnp.ones(3, jnp.bfloat16)
        >>> step = jax.jit(trainer.step, donate_argnums=(0, 1))
        >>> params, state, report = step(params, trainer.init(params), jnp.ones(2))
        >>> params[1], float(report.grad_norm)
        (Array([0.75, 0.75, 0.75], dtype=bfloat16), 2.0)
    """
    if not hasattr(tx, "init"):
        raise TypeError(f"`tx` must be an optimizer; got a {type(tx).__name__}.")
    for name, function in {"first": first, "layer": layer, "last": last}.items():
        if not callable(function):
            raise TypeError(f"`{name}` must be a function; got a {type(function).__name__}.")
    checks.positive_integer("micro_batches", micro_batches)
    max_norm = checks.limit("max_norm", max_norm)
    checks.boolean("has_aux", has_aux)
    checks.boolean("offload", offload)
    if offload:
        require_sound_jax()
    inner = optax.with_extra_args_support(tx)

    def init(params: Tree) -> LayerwiseState:
        inputs.check_params(params)
        optimizer = LayerOptimizer(inner, params, {})
        # This only refuses `tx` early. If it lacks an extra argument or a named axis here, the
        # check waits for the step, which repeats it in any case.
        with contextlib.suppress(TypeError, KeyError, NameError):
            check_optimizer(inner, optimizer.shapes, {})
        return jax.jit(optimizer.init, static_argnums=1)(params, offload)

    def step(
        params: Tree, state: Tree, batch: Tree, **extra_args: object
    ) -> tuple[Tree, LayerwiseState, Report]:
        inputs.check_params(params)
        checks.state(state, LayerwiseState)
        optimizer = LayerOptimizer(inner, params, extra_args)
        needed, trained, moving = (
            _indices(params, paths)
            for paths in check_optimizer(inner, optimizer.shapes, extra_args)
        )
        batches = inputs.MicroBatches(batch, int(micro_batches), axis_name)
        passes = Passes(first, layer, last, has_aux, batches, *needed)
        *new, report = _step(
            optimizer, passes, trained, moving[1], max_norm, offload, params, state
        )
        params, state = jax.tree.map(in_memory_of, tuple(new), (params, state))
        return params, state, report

    return Trainer(init, step)


def _step(
    optimizer: LayerOptimizer,
    passes: Passes,
    trained: Sequence[list[int]],
    moving_in_layer: list[int],
    max_norm: Scalar | None,
    offload: bool,
    params: Tree,
    state: LayerwiseState,
) -> tuple[Tree, LayerwiseState, Report]:
    shared, shared_state = jax.tree.map(on_device, (params[0], state.shared_state))
    layers, share = params[1], 1 / passes.batches.count
    trained_shared, trained_in_layer = trained
    # The other leaves are only read, and so need not go back to the host.
    leaves = dict(enumerate(jax.tree.leaves(layers)))
    moving = {i: leaves[i] for i in moving_in_layer}
    stacked_state, kept_once = optimizer.split(state.layers_state)
    x, layer_inputs, layer_aux = passes.forward(shared, layers, offload)
    loss, from_last, last_cotangent, last_aux = passes.back_through_last(shared, x)
    inputs.check_replicas(params, loss, passes.batches.replica_axes)

    def norm_with(norm: Array, sums: Grads, counted: list[int]) -> Array:
        """The norm so far, with the mean of these gradients taken in."""
        return jnp.hypot(norm, share * plain_norm([sums[i] for i in counted if i in sums]))

    def is_bad(norm: Array) -> Array:
        return ~(jnp.isfinite(loss) & jnp.isfinite(norm))

    def backward(
        factors: Sequence[Array] | None, whole_norm: Array | None = None
    ) -> tuple[tuple[Tree, Array, Arrays], Tree]:
        """Returns `(cotangent, norm, kept_once)` after the first layer, and what it has stepped.

        It steps each layer with its gradients times the `factors`. With None it takes no step.
        Unless the `whole_norm` is known, the norm so far decides whether a layer is skipped.
        """

        def through_layer(carry: Tree, turn: Turn) -> tuple[Tree, Tree, None]:
            (cotangent, norm, _), (x, fixed) = carry, turn.read
            weights = refilled(layers, jax.tree.leaves(fixed | turn.weights))
            grads, cotangent = passes.back_through_layer(turn, weights, x, cotangent)
            norm = norm_with(norm, grads, trained_in_layer)
            if factors is None:
                return (cotangent, norm, kept_once), None, None
            grads = _for_optimizer(grads, weights, share, factors)
            skip = is_bad(norm if whole_norm is None else whole_norm)
            weights, own, once = optimizer.step_layer(
                turn.layer_index, weights, turn.fetch_state(), kept_once, grads, skip
            )
            stepped = jax.tree.leaves(weights)
            return (cotangent, norm, once), ({i: stepped[i] for i in turn.weights}, own), None

        changed = UNCHANGED if factors is None else (moving, stacked_state)
        read = layer_inputs, {i: x for i, x in leaves.items() if i not in changed[0]}
        carry = last_cotangent, jnp.zeros_like(loss, float), kept_once
        return scan_layers(through_layer, carry, read, changed, reverse=True)[:2]

    # To clip, the first backward pass only measures, and a second one steps.
    (cotangent, norm, new_kept_once), stepped = backward(() if max_norm is None else None)
    grads = passes.back_through_first(shared, cotangent, from_last)
    norm = norm_with(norm, grads, trained_shared)
    factors, skip = () if max_norm is None else [shrink_factor(norm, max_norm)], is_bad(norm)
    grads = _for_optimizer(grads, shared, share, factors)
    shared, shared_state = optimizer.step_shared(shared, shared_state, grads, skip)
    if max_norm is None:  # If the step is given up after the layers' turn, they must not count it.
        new_kept_once = {i: jnp.where(skip, x, new_kept_once[i]) for i, x in kept_once.items()}
    else:
        # The barrier makes the shared gradients end before the layers need the memory again.
        shared, shared_state, factors = opaque((shared, shared_state, factors))
        (_, _, new_kept_once), stepped = backward(factors, norm)
    moving, stacked_state = stepped
    params = keys.for_next_step((shared, refilled(layers, jax.tree.leaves(leaves | moving))), skip)
    state = LayerwiseState(shared_state, optimizer.joined(stacked_state, new_kept_once))
    return params, state, Report(loss, norm, skip, layer_aux, last_aux)


def _indices(params: Tree, paths: set[Path]) -> tuple[list[int], list[int]]:
    """Those of the floats at these paths: among the shared leaves, and among those of a layer."""
    tree, count = Params(params, allow_quantized=True), len(jax.tree.leaves(params[0]))
    found = [
        i for i, (k, path) in enumerate(tree.paths.items()) if k in tree.floats and path in paths
    ]
    return [i for i in found if i < count], [i - count for i in found if i >= count]


def _for_optimizer(sums: Grads, weights: Tree, share: float, factors: Sequence[Array]) -> Tree:
    """The mean gradients, clipped, as a tree like `weights`. A leaf with none gets zeros."""
    if share != 1 or factors:
        sums = {index: rescaled(x, share, None, factors) for index, x in sums.items()}
    leaves, structure = jax.tree.flatten(keys.hidden(weights))
    grads = [sums[i] if i in sums else jnp.zeros_like(x) for i, x in enumerate(leaves)]
    return jax.tree.unflatten(structure, grads)
