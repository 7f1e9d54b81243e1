"""The public function, and the order of a step's work."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from optax_lamb import _checks as checks
from optax_lamb._format import LayerwiseState
from optax_lamb._layerwise import dependence, inputs
from optax_lamb._layerwise.halves import Halves, one_layer
from optax_lamb._layerwise.passes import Grads, Passes
from optax_lamb._math.formulas import Scalar
from optax_lamb._math.fusion import opaque
from optax_lamb._norms import UNIT, global_norm
from optax_lamb._tree import Params, Tree
from optax_lamb._wrappers.clipping import rescaled, shrink_factors


class Report(NamedTuple):
    loss: Array
    grad_norm: Array  # Over all trained leaves, before any clipping.


class Trainer(NamedTuple):
    init: Callable[[Tree], LayerwiseState]
    step: Callable[[Tree, LayerwiseState, Tree], tuple[Tree, LayerwiseState, Report]]


def layerwise(
    tx: optax.GradientTransformation,
    first: Callable[[Tree, Tree], Tree],
    layer: Callable[[Tree, Tree, Tree], Tree],
    last: Callable[[Tree, Tree, Tree], Array],
    *,
    micro_batches: int = 1,
    max_norm: Scalar | None = None,
) -> Trainer:
    """Trains a stack of layers without ever holding all their gradients. The model is:

        shared, layers = params          # Each leaf of `layers` is stacked on axis 0.
        x = first(shared, batch)
        for weights in layers: x = layer(weights, x, batch)
        loss = last(shared, x, batch)

    The forward pass keeps only each layer's input. The backward pass computes one layer again,
    takes its gradient, and steps it in place. Jit the step, and donate `params` and `state`.

    Args:
        tx: The optimizer. It sees one layer at a time, so LAMB gives each its own ratio. It is
            refused if it needs all gradients at once, as a global clip and loss scaling do.
        first: The embedding. `x` is an array of floats, or a tree of them.
        layer: One layer. It returns `x` with the same shapes and dtypes.
        last: The head and the loss. It may use the same shared leaves as `first`.
        micro_batches: Splits the batch on axis 0 into so many parts, which go through each layer in
            turn. Their gradients are summed in float32, and the loss is their mean.
        max_norm: Clips the norm of all gradients together to this, or None. That takes a second
            backward pass, and so about 1.75 times as long. Leaves that `tx` freezes do not count.

    Returns:
        A trainer with `init(params)`, which gives a `LayerwiseState`, and `step(params, state,
        batch)`, which gives `params, state, report`. The report has a `loss` and a `grad_norm`.

    >>> trainer = optax_lamb.layerwise(
    ...     optax_lamb.momentum_sgd(0.25),
    ...     first=lambda shared, batch: shared * batch,
    ...     layer=lambda weights, x, batch: weights * x,
    ...     last=lambda shared, x, batch: x.mean(),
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
    checks.limit("max_norm", max_norm)

    def init(params: Tree) -> LayerwiseState:
        inputs.check_params(params)
        _trained_places(tx, params)  # To refuse `tx` early.
        return jax.jit(Halves(tx, params).init)(params)

    def step(params: Tree, state: Tree, batch: Tree) -> tuple[Tree, LayerwiseState, Report]:
        inputs.check_params(params)
        checks.state(state, LayerwiseState)
        parts = inputs.Parts(batch, int(micro_batches))
        passes = Passes(first, layer, last, parts, *_trained_places(tx, params))
        return _step(Halves(tx, params), passes, max_norm, params, state)

    return Trainer(init, step)


def _step(
    halves: Halves, passes: Passes, max_norm: Scalar | None, params: Tree, state: LayerwiseState
) -> tuple[Tree, LayerwiseState, Report]:
    (shared, layers), share = params, 1 / passes.parts.count
    x, layer_inputs = passes.forward(shared, layers)
    # No step needs the loss. XLA might leave it till the end, and keep a copy of the head for it.
    loss, from_last, last_cotangent = opaque(passes.back_through_last(shared, x))

    def backward(start: Tree, factors: Sequence[Array] | None) -> tuple[Tree, Tree, Tree, Array]:
        """Returns the layers, their state, the first layer's cotangent and the gradients' norm.

        It steps each layer with its gradients times the `factors`. With None it takes no step.
        """

        def through_layer(carry: Tree, own: tuple[Array, Tree]) -> tuple[Tree, None]:
            (index, x), (stacks, stacked_state, cotangent, norm) = own, carry
            weights = one_layer(stacks, index)
            # Without the barrier, XLA might step some weights while it still needs the old ones.
            # It would then have to copy their whole stack.
            grads, cotangent = opaque(passes.back_through_layer(weights, x, cotangent))
            norm = _norm_with(norm, grads, share)
            if factors is not None:
                grads = _for_optimizer(grads, weights, share, factors)
                stacks, stacked_state = halves.step_layer(
                    index, stacks, stacked_state, state.layers_state, grads
                )
            return (stacks, stacked_state, cotangent, norm), None

        carry = layers, state.layers_state, start, jnp.zeros((), float)
        rows = jnp.arange(len(jax.tree.leaves(layers)[0])), layer_inputs
        return lax.scan(through_layer, carry, rows, reverse=True)[0]

    # To clip, the first backward pass only measures, and a second one steps.
    first_factors = () if max_norm is None else None
    new_layers, layers_state, cotangent, norm = backward(last_cotangent, first_factors)
    grads = passes.back_through_first(shared, cotangent, from_last)
    norm = _norm_with(norm, grads, share)
    factors = () if max_norm is None else shrink_factors(norm, max_norm)
    grads = _for_optimizer(grads, shared, share, factors)
    shared, shared_state = halves.step_shared(shared, state.shared_state, grads)
    if max_norm is not None:
        # The barrier makes the shared gradients end before the layers need the memory again.
        shared, shared_state, start = opaque((shared, shared_state, last_cotangent))
        new_layers, layers_state, _, _ = backward(start, factors)
    report = Report(loss, norm * UNIT)
    return (shared, new_layers), LayerwiseState(shared_state, layers_state), report


def _trained_places(tx: optax.GradientTransformation, params: Tree) -> list[list[int]]:
    """For each half of the parameters, the places among its leaves of those that `tx` trains."""
    shapes = jax.eval_shape(lambda shared, layers: (shared, one_layer(layers, 0)), *params)
    trained, tree = dependence.trained_leaves(tx, shapes), Params(shapes, allow_quantized=True)
    is_trained = [name in tree.floats and path in trained for name, path in tree.paths.items()]
    count = len(jax.tree.leaves(params[0]))
    return [
        [i for i, x in enumerate(half) if x] for half in (is_trained[:count], is_trained[count:])
    ]


def _norm_with(norm: Array, sums: Grads, share: float) -> Array:
    """The norm so far, with the mean of these gradients taken in. It is in multiples of `UNIT`."""
    return jnp.hypot(norm, share * global_norm(jnp.asarray, Params(sums), ()))


def _for_optimizer(sums: Grads, weights: Tree, share: float, factors: Sequence[Array]) -> Tree:
    """The mean gradients, clipped, as a tree like `weights`. A leaf with none gets zeros."""
    if share != 1 or factors:
        sums = {place: rescaled(x, share, None, factors) for place, x in sums.items()}
    leaves, structure = jax.tree.flatten(weights)
    grads = [sums[i] if i in sums else jnp.zeros_like(x) for i, x in enumerate(leaves)]
    return jax.tree.unflatten(structure, grads)
