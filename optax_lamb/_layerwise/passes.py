"""The forward and backward passes of a model whose layers are stacked.

An *activation* is a layer's input or output for all micro-batches, stacked on a new axis 0. A
*cotangent* is the loss's gradient with respect to one. Gradients are sums over the micro-batches.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_lamb._analysis.programs import dependence
from optax_lamb._base.arrays import is_on_one_device, on_host, widen
from optax_lamb._base.formulas import Scalar
from optax_lamb._base.trees import Tree
from optax_lamb._base.xla_hints import opaque, own_copy
from optax_lamb._layerwise import inputs, keys
from optax_lamb._layerwise.inputs import MicroBatches
from optax_lamb._layerwise.streaming import Turn, scan_layers

Grads = dict[int, Array]  # By the leaf's index among the shared leaves, or among those of a layer.
_Index = Array | int  # That of a micro-batch.
_Pause = Callable[[Tree], Tree]  # Returns its argument, once something else is done.


class Passes(NamedTuple):
    first: Callable[[Tree, Tree], Tree]
    layer: Callable[[Tree, Tree, Tree], Tree]
    last: Callable[[Tree, Tree, Tree], Tree]
    has_aux: bool
    batches: MicroBatches
    needed_shared: list[int]  # The indices of the leaves whose gradients are needed.
    needed_in_layer: list[int]

    def forward(self, shared: Tree, layers: Tree, offload: bool) -> tuple[Tree, Tree, Tree]:
        """The last layer's output, each layer's input as it is kept, and each layer's aux."""

        def through_layer(x: Tree, turn: Turn) -> tuple[Tree, None, Tree]:
            weights = _first_of(turn.read)
            output, aux = self._map(lambda x, i: self._layer(turn.layer_index, weights, x, i), x)
            kept = jax.tree.map(_kept, x)
            if (
                offload
            ):  # The output takes the place of `x`, and would have to wait for the transfer.
                kept = jax.tree.map(lambda y: on_host(own_copy(y)), kept)
            return output, None, (kept, aux)

        x = self._map(lambda _, index: self._first(shared, index), None)
        x, _, (layer_inputs, aux) = scan_layers(through_layer, x, layers)
        return x, layer_inputs, aux

    def back_through_last(self, shared: Tree, x: Tree) -> tuple[Array, Grads, Tree, Tree]:
        """The loss, the shared gradients from `last`, the cotangent of `x`, and the aux."""

        def terms(x: Tree, index: _Index) -> tuple[Array, Array | None]:
            return self._last(shared, x, index)[0]

        def mean(values: Array) -> Array:
            return self.batches.mean_over_replicas(values.mean())

        mean_total: Scalar = 0.0
        mean_weight: Scalar = 1.0
        if jax.eval_shape(lambda: terms(_first_of(x), 0))[1] is not None:
            # The gradients are scaled by the sum of all weights, so that is needed first. Unless a
            # weight depends on the parameters, XLA drops all the other work of this pass.
            mean_total, mean_weight = map(mean, self._map(terms, x))

        def objective(shared: Tree, x: Tree, index: _Index) -> tuple[Array, Tree]:
            """By the quotient rule, its mean has the gradient of `sum(totals) / sum(weights)`."""
            (total, weight), aux = self._last(shared, x, index)
            if weight is None:
                return total, (total, aux)
            return (total - weight * (mean_total / mean_weight)) / mean_weight, (total, aux)

        # XLA might leave the totals or the aux till the end, and keep a copy of the head for them.
        results = opaque(self._back(objective, shared, self.needed_shared, x, None))
        grads, cotangent, (totals, aux) = results
        return mean(totals) / mean_weight, grads, cotangent, aux

    def back_through_layer(
        self, turn: Turn, weights: Tree, x: Tree, cotangent: Tree
    ) -> tuple[Grads, Tree]:
        """The gradients of one layer, whose `weights` keep their first axis, and of its input."""

        def layer(weights: Tree, x: Tree, index: _Index) -> tuple[Tree, None]:
            return self._layer(turn.layer_index, _first_of(weights), x, index)[0], None

        x = jax.tree.map(lambda kept, like: kept[0].reshape(like.shape), x, cotangent)
        grads, cotangent, _ = self._back(
            layer, weights, self.needed_in_layer, x, cotangent, halfway=turn.after_sending
        )
        # Without the barrier, XLA might step some weights while it still needs the old ones. It
        # would then have to copy those of all layers.
        grads, cotangent = opaque((grads, cotangent))
        return self.batches.mean_over_replicas(grads), cotangent

    def back_through_first(self, shared: Tree, cotangent: Tree, from_last: Grads) -> Grads:
        """The whole gradients of the shared leaves. A tied one has a term from each end."""

        def first(shared: Tree, _: None, index: _Index) -> tuple[Tree, None]:
            return self._first(shared, index), None

        grads, _, _ = self._back(first, shared, self.needed_shared, None, cotangent, from_last)
        return self.batches.mean_over_replicas(grads)

    def _first(self, shared: Tree, index: _Index) -> Tree:
        x = self.first(*self.batches.arguments(shared, index))
        return self.batches.for_each_replica(inputs.check_activation(x))

    def _layer(
        self, layer_index: Array, weights: Tree, x: Tree, index: _Index
    ) -> tuple[Tree, Tree]:
        weights, batch = keys.for_layer(self.batches.arguments(weights, index), layer_index)
        output, aux = self._with_aux("layer", self.layer(weights, x, batch))
        return self.batches.for_each_replica(inputs.check_same_type(x, output)), aux

    def _last(self, shared: Tree, x: Tree, index: _Index) -> tuple[Any, Tree]:
        shared, batch = self.batches.arguments(shared, index)
        loss, aux = self._with_aux("last", self.last(shared, x, batch))
        return inputs.check_loss(loss), aux

    def _with_aux(self, function: str, result: Tree) -> tuple[Tree, Tree]:
        return inputs.check_aux(function, result) if self.has_aux else (result, None)

    def _map(self, function: Callable[[Tree, _Index], Tree], x: Tree) -> Tree:
        """`function(x, index)` for each micro-batch."""
        return self._scan(lambda _, x, index: (None, function(x, index)), None, x)[1]

    def _scan(
        self, function: Callable[..., Any], carry: Tree, x: Tree, halfway: _Pause | None = None
    ) -> tuple[Tree, Tree]:
        """`lax.scan` of `function(carry, x, index)`. With one micro-batch, any carry will do.

        After half of the micro-batches, the carry goes through `halfway`.
        """
        if (count := self.batches.count) == 1:
            carry, result = function(carry, _first_of(x), 0)
            return carry, jax.tree.map(lambda y: jnp.expand_dims(y, 0), result)

        def scan(carry: Tree, which: slice) -> tuple[Tree, Tree]:
            each = jax.tree.map(lambda y: y[which], (x, jnp.arange(count)))
            return lax.scan(lambda carry, own: function(carry, *own), carry, each)

        if halfway is None:
            return scan(carry, slice(None))
        carry, early = scan(carry, slice(count // 2))
        carry, late = scan(halfway(carry), slice(count // 2, None))
        return carry, jax.tree.map(lambda *halves: jnp.concatenate(halves), early, late)

    def _back(
        self,
        function: Callable[[Tree, Tree, _Index], tuple[Tree, Tree]],
        weights: Tree,
        needed: list[int],
        x: Tree,
        cotangent: Tree,
        so_far: Grads | None = None,
        halfway: _Pause | None = None,
    ) -> tuple[Grads, Tree, Tree]:
        """Differentiates the first result of `function(weights, x, index)`.

        That is a scalar if there is no `cotangent`. Returns the gradients added to those `so_far`,
        the cotangent of `x`, and the function's second results.
        """
        leaves, structure = jax.tree.flatten(weights)

        def applied(changed: Grads, x: Tree, index: _Index) -> tuple[Tree, Tree]:
            all_leaves = [changed.get(i, leaf) for i, leaf in enumerate(leaves)]
            return function(jax.tree.unflatten(structure, all_leaves), x, index)

        # A sum of zeros would take as much memory as any other, so unused leaves get no sum.
        candidates = {i: leaves[i] for i in needed}
        program = jax.make_jaxpr(lambda changed: applied(changed, _first_of(x), 0)[0])(candidates)
        used = set[int]().union(*dependence(program)[0])
        varied = {i: leaves[i] for number, i in enumerate(needed) if number in used}
        varied = self.batches.for_each_replica(varied)

        def add_micro_batch(sums: Grads, own: Tree, index: _Index) -> tuple[Grads, Tree]:
            result, pull_back, others = jax.vjp(
                lambda changed, x: applied(changed, x, index), varied, own[0], has_aux=True
            )
            grads, of_x = pull_back(jnp.ones_like(result) if cotangent is None else own[1])
            grads = {i: widen(sums[i]) + widen(g) if i in sums else g for i, g in grads.items()}
            return grads, (of_x, others)

        so_far = so_far or {}
        sums = {i: x for i, x in so_far.items() if i in varied}
        if self.batches.count > 1:
            # If XLA knew these for zeros, a GPU would keep them to serve the step's own zeros too.
            zero = opaque(jnp.float32(0))
            sums = {i: jnp.full_like(widen(leaf), zero) for i, leaf in varied.items()} | sums
        sums, (of_x, others) = self._scan(add_micro_batch, sums, (x, cotangent), halfway)
        return so_far | sums, of_x, others


def _first_of(stacked: Tree) -> Tree:
    return jax.tree.map(lambda x: x[0], stacked)


def _kept(x: Array) -> Array:
    """An activation with one axis for each micro-batch, unless it may be split between devices.

    If the layers want their input in another order, a GPU would otherwise transpose the inputs of
    all layers at once, into a second copy.
    """
    is_whole = is_on_one_device(x) and not any(jax.typeof(x).sharding.spec)
    return x.reshape(len(x), -1) if is_whole else x
