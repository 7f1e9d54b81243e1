"""Runs a piece of the loss for all micro-batches, forwards or backwards.

`values` are the arrays of the forward pass, and `gradients` those of the loss with respect to them.
Data has a row for each micro-batch in both. The gradient of a weight is a sum over them.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_lamb._base.arrays import sharded_like, varying_along, varying_axes, widen
from optax_lamb._base.trees import Tree
from optax_lamb._base.xla_hints import opaque, together
from optax_lamb._layerwise.batches import MicroBatches, Values
from optax_lamb._layerwise.stages import Piece


class Passes(NamedTuple):
    batches: MicroBatches
    loss_factors: Array | None  # For each micro-batch. One with a factor of 0 adds nothing.

    def forward(self, piece: Piece, inputs: Values) -> Values:
        """The piece's outputs."""
        inputs = self.batches.for_each_replica(inputs)
        if piece.is_once:
            return _evaluate(piece, inputs)

        def of_micro_batch(_: None, index: Array | int) -> tuple[None, Values]:
            return None, _evaluate(piece, _one_micro_batch(piece, inputs, index))

        return self._over_micro_batches(of_micro_batch, None)[1]

    def backward(self, piece: Piece, inputs: Values, gradients: Values) -> tuple[Values, Values]:
        """Replaces the gradients of its outputs with those of its inputs, and gives its outputs."""
        cotangents = {x: gradients[x] for x in piece.outputs if x in gradients}
        gradients = {k: x for k, x in gradients.items() if k not in cotangents}
        if piece.is_once:
            found, outputs = self._vjp(piece, inputs, cotangents)
            return added(gradients, found), outputs
        sums = self.first_sums(piece, inputs, gradients)
        gradients = {k: x for k, x in gradients.items() if k not in sums}
        sums, (of_data, outputs) = self.pull_back(piece, inputs, cotangents, sums)
        # Without the barrier, XLA might step some weights while it still needs the old ones. It
        # would then have to copy those.
        sums, of_data = together(sums, of_data)
        return added(gradients, sums | of_data), outputs

    def first_sums(self, piece: Piece, inputs: Values, so_far: Values) -> Values:
        """The float32 sums that the loop over the micro-batches starts from, if there is a loop."""
        weights = [x for x in piece.weights if x in piece.varied and self.batches.count > 1]
        sums = {x: widen(so_far[x]) for x in weights if x in so_far}
        return self.zeros({x: inputs[x] for x in weights}) | sums

    def zeros(self, arrays: Values) -> Values:
        """The start of a sum of gradients for each of these arrays."""
        # If XLA knew these for zeros, a GPU would keep them to serve the step's own zeros too.
        zero = opaque(jnp.float32(0))
        zeros: Values = jax.tree.map(lambda x: jnp.full_like(widen(x), zero), arrays)
        return self.batches.for_each_replica(zeros)

    def pull_back(
        self,
        piece: Piece,
        inputs: Values,
        cotangents: Values,
        sums: Values,
        which: range | None = None,
    ) -> tuple[Values, tuple[Values, Values]]:
        """Adds to the `sums` for the weights, for all micro-batches or `which` of them.

        Returns the gradients of the data, and the outputs, too.
        """

        def add_micro_batch(sums: Values, index: Array | int) -> tuple[Values, Tree]:
            own_inputs = _one_micro_batch(piece, inputs, index)
            own_cotangents = {value: x[index] for value, x in cotangents.items()}
            found, outputs = self._vjp(piece, own_inputs, own_cotangents)
            of_weights = {x: found.pop(x) for x in piece.weights if x in found}
            if self.loss_factors is not None:  # A factor of zero would not remove a NaN.
                is_ignored = self.loss_factors[index] == 0
                of_weights = {k: jnp.where(is_ignored, 0, x) for k, x in of_weights.items()}
            return added(sums, of_weights), (found, outputs)

        return self._over_micro_batches(add_micro_batch, sums, which)

    def _vjp(self, piece: Piece, inputs: Values, cotangents: Values) -> tuple[Values, Values]:
        """For one micro-batch, the gradients of the inputs, and the outputs."""
        inputs = self.batches.for_each_replica(inputs)

        def function(varied: Values) -> tuple[Values, Values]:
            outputs = _evaluate(piece, inputs | varied)
            return {x: outputs[x] for x in cotangents}, outputs

        varied = {x: inputs[x] for x in piece.varied}
        results, pull_back, outputs = jax.vjp(function, varied, has_aux=True)
        return pull_back(jax.tree.map(in_type_of, cotangents, results))[0], outputs

    def _over_micro_batches(
        self,
        function: Callable[[Tree, Array | int], tuple[Tree, Tree]],
        carry: Tree,
        which: range | None = None,
    ) -> tuple[Tree, Tree]:
        """`lax.scan` of `function(carry, index)`. With one micro-batch, any carry will do."""
        if self.batches.count > 1:
            return lax.scan(function, carry, jnp.array(list(which or range(self.batches.count))))
        carry, result = function(carry, 0)
        return carry, jax.tree.map(lambda x: jnp.expand_dims(x, 0), result)


def added(sums: Values, terms: Values) -> Values:
    """Each sum has at least 32 bits."""
    return sums | {k: widen(sums[k]) + widen(x) if k in sums else x for k, x in terms.items()}


def in_type_of(gradient: Array, x: Array) -> Array:
    return varying_along(sharded_like(gradient.astype(x.dtype), x), tuple(varying_axes(x)))


def _evaluate(piece: Piece, inputs: Values) -> Values:
    known = dict(inputs)
    for operation in piece.operations:
        assert operation.function
        outputs = operation.function(*(known[x] for x in operation.inputs))
        known |= zip(operation.outputs, outputs, strict=True)
    return {x: known[x] for x in piece.outputs}


def _one_micro_batch(piece: Piece, inputs: Values, index: Array | int) -> Values:
    return {x: inputs[x] for x in piece.weights} | {x: inputs[x][index] for x in piece.data}
