"""The forward and backward passes of a model whose layers are stacked.

An *activation* is a layer's input or output for all micro-batches, stacked on a new axis 0. A
*cotangent* is the loss's gradient with respect to one. Gradients are sums over the micro-batches.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_lamb._layerwise import inputs
from optax_lamb._layerwise.dependence import sources
from optax_lamb._layerwise.inputs import Parts
from optax_lamb._math.array_types import is_on_one_device
from optax_lamb._math.fusion import opaque
from optax_lamb._math.rounding import widen
from optax_lamb._tree import Tree

Grads = dict[int, Array]  # By the leaf's place in its half of the parameters.


class Passes(NamedTuple):
    first: Callable[[Tree, Tree], Tree]
    layer: Callable[[Tree, Tree, Tree], Tree]
    last: Callable[[Tree, Tree, Tree], Array]
    parts: Parts
    trained_shared: list[int]  # The places of the leaves whose gradients are needed.
    trained_in_layer: list[int]

    def forward(self, shared: Tree, layers: Tree) -> tuple[Tree, Tree]:
        """The last layer's output, and each layer's input in the form that it is kept in."""

        def through_layer(x: Tree, weights: Tree) -> tuple[Tree, Tree]:
            output = self._map(lambda batch, x: self._layer(weights, x, batch), x)
            return output, jax.tree.map(_kept, x)

        x = self._map(lambda batch, _: inputs.check_activation(self.first(shared, batch)), None)
        return lax.scan(through_layer, x, layers)

    def back_through_last(self, shared: Tree, x: Tree) -> tuple[Array, Grads, Tree]:
        """The mean loss, the shared gradients that come from `last`, and the cotangent of `x`."""

        def loss(shared: Tree, x: Tree, batch: Tree) -> Array:
            return inputs.check_loss(self.last(shared, x, batch))

        grads, cotangent, losses = self._back(loss, shared, self.trained_shared, x, None)
        return widen(losses).mean(), grads, cotangent

    def back_through_layer(self, weights: Tree, x: Tree, cotangent: Tree) -> tuple[Grads, Tree]:
        """The gradients of one layer, whose `weights` keep their first axis, and of its input."""

        def layer(weights: Tree, x: Tree, batch: Tree) -> Tree:
            return self._layer(jax.tree.map(lambda w: w[0], weights), x, batch)

        x = jax.tree.map(lambda kept, like: kept.reshape(like.shape), x, cotangent)
        return self._back(layer, weights, self.trained_in_layer, x, cotangent)[:2]

    def back_through_first(self, shared: Tree, cotangent: Tree, from_last: Grads) -> Grads:
        """The whole gradients of the shared leaves. A tied one has a part from each end."""

        def first(shared: Tree, _: None, batch: Tree) -> Tree:
            return self.first(shared, batch)

        return self._back(first, shared, self.trained_shared, None, cotangent, from_last)[0]

    def _layer(self, weights: Tree, x: Tree, batch: Tree) -> Tree:
        return inputs.check_same_type(x, self.layer(weights, x, batch))

    def _map(self, function: Callable[[Tree, Tree], Tree], x: Tree) -> Tree:
        """`function(batch, x)` for each micro-batch."""
        return self._scan(lambda _, batch, x: (None, function(batch, x)), None, x)[1]

    def _scan(self, function: Callable[..., Any], carry: Tree, x: Tree) -> tuple[Tree, Tree]:
        """`lax.scan` of `function(carry, batch, x)`. With one part, the carry's type is free."""
        if self.parts.count == 1:
            carry, result = function(carry, self.parts[0], jax.tree.map(lambda x: x[0], x))
            return carry, jax.tree.map(lambda y: jnp.expand_dims(y, 0), result)
        rows = jnp.arange(self.parts.count), x
        return lax.scan(lambda carry, row: function(carry, self.parts[row[0]], row[1]), carry, rows)

    def _back(
        self,
        function: Callable[[Tree, Tree, Tree], Tree],
        weights: Tree,
        trained: list[int],
        x: Tree,
        cotangent: Tree,
        so_far: Grads | None = None,
    ) -> tuple[Grads, Tree, Array]:
        """Differentiates `function(weights, x, batch)`. Without a `cotangent` it gives the loss.

        Returns the gradients added to those `so_far`, the cotangent of `x`, and any losses.
        """
        leaves, structure = jax.tree.flatten(weights)

        def applied(changed: Grads, x: Tree, batch: Tree) -> Tree:
            all_leaves = [changed.get(place, leaf) for place, leaf in enumerate(leaves)]
            return function(jax.tree.unflatten(structure, all_leaves), x, batch)

        def on_first_part(arrays: list[Array]) -> list[Array]:
            changed = dict(zip(trained, arrays, strict=True))
            one_x = jax.tree.map(lambda x: x[0], x)
            return jax.tree.leaves(applied(changed, one_x, self.parts[0]))

        # A sum of zeros would take as much memory as any other, so unused leaves get no sum.
        used = set[int]().union(*sources(on_first_part, [leaves[place] for place in trained]))
        varied = {trained[i]: leaves[trained[i]] for i in used}

        def add_part(sums: Grads, batch: Tree, own: tuple[Tree, Tree]) -> tuple[Grads, Tree]:
            result, pull_back = jax.vjp(lambda w, x: applied(w, x, batch), varied, own[0])
            grads, of_x = pull_back(jnp.ones_like(result) if cotangent is None else own[1])
            grads = {k: widen(sums[k]) + widen(g) if k in sums else g for k, g in grads.items()}
            return grads, (of_x, result if cotangent is None else None)

        so_far = so_far or {}
        sums = {k: x for k, x in so_far.items() if k in varied}
        if self.parts.count > 1:
            # If XLA knew these for zeros, a GPU would keep them to serve the step's own zeros too.
            zero = opaque(jnp.float32(0))
            sums = {k: jnp.full_like(widen(leaf), zero) for k, leaf in varied.items()} | sums
        sums, (of_x, losses) = self._scan(add_part, sums, (x, cotangent))
        return so_far | sums, of_x, losses


def _kept(x: Array) -> Array:
    """An activation with one axis for each micro-batch, unless it may be split between devices.

    If the layers want their input in another order, a GPU would otherwise transpose the inputs of
    all layers at once, into a second copy.
    """
    return x.reshape(len(x), -1) if is_on_one_device(x) else x
