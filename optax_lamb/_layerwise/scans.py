"""Runs a stage that is a scan, one layer at a time, for all micro-batches."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from optax_lamb._base.arrays import is_on_one_device, on_host
from optax_lamb._base.trees import Tree
from optax_lamb._base.xla_hints import own_copy, together
from optax_lamb._layerwise.batches import Values
from optax_lamb._layerwise.operations import Scan, Slice
from optax_lamb._layerwise.passes import Passes, added, in_type_of
from optax_lamb._layerwise.stages import Piece, Stage
from optax_lamb._layerwise.streaming import (
    Arrays,
    Stack,
    Stacks,
    Update,
    joined,
    read_layers,
    scan_layers,
)


class _Turn(NamedTuple):
    """The gradients at hand during one layer's turn in the backward pass."""

    of_carries: Values  # Those of what this layer hands to the next.
    of_constants: Values  # Such as an encoder's output. They are summed over the layers so far.
    of_weights: Values  # This layer's own, summed over the micro-batches so far.
    of_data: list[Values]  # This layer's own, for each group of micro-batches so far.


class ScanPasses(NamedTuple):
    passes: Passes
    stage: Stage
    scan: Scan
    values: Values  # Only the stacks among them may be on the host.

    def forward(self, offload: bool) -> Values:
        """The scan's outputs, and under the number of each layer's input, those of all layers."""
        piece, scan = self.stage.forward, self.scan
        constants = self.stage.whole_inputs(piece, self.values)

        def through_layer(carried: Values, layer: Values) -> tuple[Values, Values]:
            outputs = self.passes.forward(piece, constants | layer | carried)
            needed = {k: x for k, x in carried.items() if k in self.stage.backward.data}
            kept = {k: _kept(x, offload) for k, x in needed.items()}
            kept |= {x.whole: outputs[x.part] for x in scan.outputs}
            return {x.before: outputs[x.after] for x in scan.carries}, kept

        carried = {x.before: self.values[x.first] for x in scan.carries}
        stacks = self._stacks(piece)
        carried, kept = read_layers(through_layer, carried, stacks, scan.depth, scan.reverse)
        kept |= {x.whole: joined(kept[x.whole], 1) for x in scan.outputs}
        return kept | {x.last: carried[x.before] for x in scan.carries}

    def backward(self, gradients: Values, update: Update) -> tuple[Values, Stacks, Stacks, Tree]:
        """Takes the `gradients` back through the scan, and `update`s each layer on the way.

        Returns the new gradients, the new weights and state, and the result for each layer.
        """
        piece, scan, gradients = self.stage.backward, self.scan, dict(gradients)
        constants, parts = self.stage.whole_inputs(piece, self.values), self.stage.streamed
        changed = {parts[leaf]: x for leaf, x in update.weights.items()}
        read = {k: x for k, x in self._stacks(piece).items() if k not in changed}
        read |= {
            x.before: Stack(self.values[x.before]) for x in scan.carries if x.before in piece.data
        }
        read |= {
            x.part: Stack(gradients.pop(x.whole), 1) for x in scan.outputs if x.whole in gradients
        }

        carries = [x for x in scan.carries if x.after in piece.outputs or x.before in piece.varied]
        of_carries = {x.after: jnp.zeros_like(self.values[x.first]) for x in carries}
        for x in (x for x in carries if x.last in gradients):
            of_carries[x.after] = in_type_of(gradients.pop(x.last), self.values[x.first])
        zeros = self.passes.zeros({k: x for k, x in constants.items() if k in piece.varied})

        # In two halves, the micro-batches hide both transfers of a layer that is on the host.
        count = self.passes.batches.count
        halves = [range(count // 2), range(count // 2, count)]
        groups = halves if update.is_on_host and count > 1 else [range(count)]
        turn, (weights, state), (of_parts, results) = scan_layers(
            [functools.partial(self._pull_back, constants, which) for which in groups],
            functools.partial(self._finish, update),
            _Turn(of_carries, zeros, {}, []),
            read,
            (changed, update.state),
            scan.depth,
            not scan.reverse,
        )

        gradients = added(gradients, turn.of_constants)
        for x in (x for x in carries if x.before in piece.varied):
            gradients = added(gradients, {x.first: turn.of_carries[x.after]})
        for own in (x for x in scan.inputs if x.part in of_parts):
            whole = joined(of_parts[own.part], _axis(own, piece))
            gradients = added(gradients, {own.whole: whole})
        return gradients, {leaf: weights[parts[leaf]] for leaf in update.weights}, state, results

    def _pull_back(self, constants: Values, which: range, turn: _Turn, layer: Values) -> _Turn:
        """Takes some of the micro-batches back through one layer."""
        piece, inputs = self.stage.backward, constants | layer
        for x in (x for x in self.scan.carries if x.before in layer):
            inputs[x.before] = layer[x.before].reshape(self.values[x.first].shape)
        inputs, cotangents = {x: inputs[x] for x in piece.inputs}, layer | turn.of_carries
        cotangents = {x: cotangents[x] for x in piece.outputs}
        sums = turn.of_weights or self.passes.first_sums(piece, inputs, {})
        sums, (of_data, _) = self.passes.pull_back(piece, inputs, cotangents, sums, which)
        return turn._replace(of_weights=sums, of_data=[*turn.of_data, of_data])

    def _finish(
        self, update: Update, turn: _Turn, index: Array, layer: Values, state: Arrays
    ) -> tuple[_Turn, tuple[Arrays, Arrays], Tree]:
        """Updates one layer. The gradients of its other parts go out with the update's result."""
        of_data = jax.tree.map(lambda *groups: jnp.concatenate(groups), *turn.of_data)
        (found,) = together(turn.of_weights | of_data)  # As in `Passes.backward`.
        parts = self.stage.streamed
        grads = {leaf: found.pop(part) for leaf, part in parts.items() if part in found}
        weights = {leaf: layer[part] for leaf, part in parts.items()}
        weights, state, result = update.function(index, weights, grads, state)

        of_carries = jax.tree.map(jnp.zeros_like, turn.of_carries)
        of_carries |= {x.after: found.pop(x.before) for x in self.scan.carries if x.before in found}
        of_constants = added(turn.of_constants, {x: found.pop(x) for x in turn.of_constants})
        changed = {parts[leaf]: x for leaf, x in weights.items()}, state
        return _Turn(of_carries, of_constants, {}, []), changed, (found, result)

    def _stacks(self, piece: Piece) -> Stacks:
        used = (x for x in self.scan.inputs if x.part in piece.inputs)
        return {x.part: Stack(self.values[x.whole], _axis(x, piece)) for x in used}


def _axis(own: Slice, piece: Piece) -> int:
    """That of the layers. In data, it comes after that of the micro-batches."""
    return own.axis + (own.part in piece.data)


def _kept(x: Array, offload: bool) -> Array:
    """A layer's input, as it waits for the backward pass.

    It has one axis for each micro-batch, unless it may be split between devices. If the layers want
    their input in another order, a GPU would otherwise transpose the inputs of all layers at once,
    into a second copy.
    """
    if is_on_one_device(x) and not any(jax.typeof(x).sharding.spec):
        x = x.reshape(len(x), -1)
    # The layer's output takes the place of `x`, and would have to wait for the transfer.
    return on_host(own_copy(x)) if offload else x
