"""The order of a step's work: forwards, and then backwards while the leaves are stepped."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from optax_lamb._analysis.dependence import Leaves
from optax_lamb._base.arrays import in_memory_of, on_device
from optax_lamb._base.formulas import Scalar, shrink_factor
from optax_lamb._base.trees import Tree
from optax_lamb._base.xla_hints import together
from optax_lamb._clipping import rescaled
from optax_lamb._layerwise import keys
from optax_lamb._layerwise.batches import Values
from optax_lamb._layerwise.optimizer import Optimizer, Part
from optax_lamb._layerwise.passes import Passes, load
from optax_lamb._layerwise.scans import ScanPasses
from optax_lamb._layerwise.stages import Plan
from optax_lamb._layerwise.streaming import Arrays, Stack, Stacks, Update, scan_layers
from optax_lamb._step.schedules import plain_norm


class Report(NamedTuple):
    """What a step of `layerwise` says about itself."""

    loss: Array
    aux: Tree  # None without `has_aux`. With `micro_batches`, it is stacked on a new first axis.
    grad_norm: Array  # Over all trained leaves, before any clipping.
    skipped: Array  # Whether nothing has changed, because the loss or a gradient was not finite.
    partial: Array  # Whether only some leaves were stepped, because the others' were not finite.


class _Outcome(NamedTuple):
    """Of one part, or of each of its layers."""

    norm: Array
    is_skipped: Array | None  # None if there was nothing to change.


class _Run(NamedTuple):
    """What a backward pass has changed so far."""

    weights: Values
    state: Arrays
    outcomes: list[_Outcome]


class _Verdict(NamedTuple):
    """What is known before the first leaf is stepped."""

    is_bad: Array  # Whether the whole step is skipped.
    factors: Sequence[Array] = ()  # They clip the gradients.


class Step(NamedTuple):
    plan: Plan
    passes: Passes
    optimizer: Optimizer
    leaves: Leaves
    max_norm: Scalar | None
    offload: bool
    extra_args: Mapping[str, object]

    def take(self, weights: Values, state: Arrays) -> tuple[Values, Arrays, Report]:
        """The new weights and state. The report's aux is a list of arrays."""
        batches, factors = self.passes.batches, self.passes.loss_factors
        values, last = self._forward(), self.plan.stages[-1]
        loss_value, *aux_values = self.plan.program.results
        seeds = jnp.ones(batches.count) if factors is None else factors
        seeds = seeds.astype(self.plan.program.types[loss_value].dtype)

        # The last stage gives the loss and its own gradients at once. Without the barrier, XLA
        # might leave the loss or the aux till the end, and keep a copy of the head for them.
        inputs, _ = load(last.forward, values)
        found = self.passes.backward(last.forward, inputs, {loss_value: seeds})
        gradients, outputs = together(*found)
        losses = jnp.where(seeds == 0, 0, seeds * outputs[loss_value])
        loss = batches.mean_over_replicas(losses.mean())
        run, verdict = _Run(weights, state, []), _Verdict(~jnp.isfinite(loss))

        if self.max_norm is not None:  # A first backward pass only measures the gradients.
            norm = _total_norm(self._backward(values, inputs, gradients, run, None))
            is_bad = verdict.is_bad | ~jnp.isfinite(norm)
            verdict = _Verdict(is_bad, [shrink_factor(norm, self.max_norm)])
            # The second pass depends on the first, so XLA can neither merge nor overlap them.
            inputs, seeds = load(last.backward, values, jnp.where(is_bad, 0, seeds))
            gradients = {loss_value: seeds} if last.backward.outputs else {}
            gradients, _ = self.passes.backward(last.backward, inputs, gradients)
        run = self._backward(values, inputs, gradients, run, verdict)
        if self.max_norm is None:
            norm = _total_norm(run)

        skips = [x.is_skipped.ravel() for x in run.outcomes if x.is_skipped is not None]
        are_skipped = jnp.concatenate(skips) if skips else verdict.is_bad
        skipped, partial = are_skipped.all(), are_skipped.any() & ~are_skipped.all()
        state = run.state | self.optimizer.advance(state, skipped, self.extra_args)
        report = Report(loss, [outputs[x] for x in aux_values], norm, skipped, partial)
        return keys.for_next_step(run.weights, skipped), state, report

    def _forward(self) -> Values:
        """The values that cross a cut, up to the last stage."""
        values = dict(self.passes.batches.values)
        for stage in self.plan.stages[:-1]:
            if stage.scan:
                values |= ScanPasses(self.passes, stage, stage.scan, values).forward(self.offload)
            else:
                values |= self.passes.forward(stage.forward, load(stage.forward, values)[0])
        return values

    def _backward(
        self, values: Values, inputs: Values, gradients: Values, run: _Run, verdict: _Verdict | None
    ) -> _Run:
        """Goes on from the last stage's inputs and gradients. With no verdict, it only measures."""
        for stage in reversed(self.plan.stages):
            if stage.scan and stage.backward.outputs:
                scan = ScanPasses(self.passes, stage, stage.scan, values)
                gradients, changes = self._through_scan(scan, gradients, run, verdict)
                # A carry has a gradient even if its first value needs none.
                gradients = {k: x for k, x in gradients.items() if k in self.plan.active}
                run = _merged(run, changes)
            elif stage is not self.plan.stages[-1] and stage.backward.outputs:
                inputs, gradients = load(stage.backward, values, gradients)
                gradients, _ = self.passes.backward(stage.backward, inputs, gradients)
            for depth, leaves in self.optimizer.by_depth(stage.finished).items():
                grads = {x: gradients[x] for x in leaves if x in gradients}
                gradients = {k: x for k, x in gradients.items() if k not in grads}
                if verdict is None:
                    changes = _Run({}, {}, [self._measured(grads)])
                elif depth:
                    changes = self._step_stacks(leaves, depth, grads, run, verdict)
                else:
                    weights = {x: on_device(inputs.get(x, run.weights[x])) for x in leaves}
                    changes = self._step_leaves(weights, grads, run, verdict)
                # The next stage waits for this step, so that gradients cannot pile up.
                changes, gradients = together(changes, gradients)
                run = _merged(run, changes)
            inputs = {}
        return run

    def _through_scan(
        self, scan: ScanPasses, gradients: Values, run: _Run, verdict: _Verdict | None
    ) -> tuple[Values, _Run]:
        """The new gradients, and the changes."""
        if verdict is None or not scan.stage.streamed:

            def measure(index: Array, weights: Arrays, grads: Arrays, state: Arrays) -> Tree:
                return {}, {}, self._measured(grads)

            gradients, _, _, outcome = scan.backward(gradients, Update({}, {}, measure))
            return gradients, _Run({}, {}, [outcome])
        part = Part(self.optimizer, list(scan.stage.streamed), is_stacked=True)
        gradients, *updated = scan.backward(gradients, self._update_of_layers(part, run, verdict))
        return gradients, _changes_of_layers(part, run, *updated)

    def _step_leaves(self, weights: Arrays, grads: Arrays, run: _Run, verdict: _Verdict) -> _Run:
        part = Part(self.optimizer, sorted(weights), is_stacked=False)
        changed, others = part.read(run.state)
        grads, outcome, skip = self._judged(part, grads, verdict)
        others, extra_args = keys.apart((others, self.extra_args), part.leaves[0])
        state = others | jax.tree.map(on_device, changed)
        weights, state = part.step(weights, grads, state, skip, extra_args)
        moved = {x: in_memory_of(weights[x], run.weights[x]) for x in self._moving(part)}
        return _Run(moved, part.written(run.state, state), [outcome])

    def _step_stacks(
        self, leaves: list[int], depth: int, grads: Arrays, run: _Run, verdict: _Verdict
    ) -> _Run:
        """Steps stacked leaves whose gradients are whole, one layer at a time."""
        part = Part(self.optimizer, leaves, is_stacked=True)
        update, axes = self._update_of_layers(part, run, verdict), self.optimizer.axes
        read = {x: Stack(run.weights[x], axes[x]) for x in leaves}
        read = {k: x for k, x in read.items() if k not in update.weights}

        def finish(_: None, index: Array, layer: Arrays, state: Arrays) -> Tree:
            own_grads = {leaf: Stack(x, axes[leaf]).layer(index) for leaf, x in grads.items()}
            weights, state, result = update.function(index, layer, own_grads, state)
            return None, (weights, state), result

        _, changed, results = scan_layers([], finish, None, read, update[:2], depth)
        return _changes_of_layers(part, run, *changed, results)

    def _update_of_layers(self, part: Part, run: _Run, verdict: _Verdict) -> Update:
        changed, others = part.read(run.state)
        moving = self._moving(part)  # The others are only read, and need not go back to the host.

        def step_layer(index: Array, weights: Arrays, grads: Arrays, slices: Arrays) -> Tree:
            grads, outcome, skip = self._judged(part, grads, verdict)
            own = keys.apart(keys.apart((others, self.extra_args), part.leaves[0]), index)
            weights, slices, once = part.step_layer(weights, grads, slices, own[0], skip, own[1])
            return {x: weights[x] for x in moving}, slices, (outcome, once)

        weights = {x: Stack(run.weights[x], self.optimizer.axes[x]) for x in moving}
        state = {place: Stack(x, part.axis_of(place) or 0) for place, x in changed.items()}
        return Update(weights, state, step_layer)

    def _moving(self, part: Part) -> list[int]:
        return [x for x in part.leaves if x in self.leaves.moving]

    def _averaged(self, sums: Arrays) -> tuple[Arrays, Array]:
        """The sums over the micro-batches, averaged over the replicas, and the mean's norm."""
        sums = self.passes.batches.mean_over_replicas(sums)
        trained = [x for leaf, x in sums.items() if leaf in self.leaves.trained]
        return sums, plain_norm(trained) / self.passes.batches.count

    def _measured(self, sums: Arrays) -> _Outcome:
        return _Outcome(self._averaged(sums)[1], None)

    def _judged(
        self, part: Part, sums: Arrays, verdict: _Verdict
    ) -> tuple[Arrays, _Outcome, Array]:
        """The gradients for the optimizer, the outcome, and whether this part is skipped."""
        grads, norm = self._averaged(sums)
        if (count := self.passes.batches.count) > 1 or verdict.factors:
            grads = {k: rescaled(x, 1 / count, None, verdict.factors) for k, x in grads.items()}
        skip = verdict.is_bad if verdict.factors else verdict.is_bad | ~jnp.isfinite(norm)
        can_change = part.own or self._moving(part)
        return grads, _Outcome(norm, skip if can_change else None), skip


def _changes_of_layers(
    part: Part, run: _Run, weights: Stacks, state: Stacks, results: Tree
) -> _Run:
    outcome, kept_once = results
    moved, arrays = ({k: x.array for k, x in stacks.items()} for stacks in (weights, state))
    arrays |= {place: x[0] for place, x in kept_once.items()}
    return _Run(moved, part.written(run.state, arrays), [outcome])


def _merged(run: _Run, changes: _Run) -> _Run:
    outcomes = run.outcomes + changes.outcomes
    return _Run(run.weights | changes.weights, run.state | changes.state, outcomes)


def _total_norm(run: _Run) -> Array:
    return jnp.linalg.norm(jnp.hstack([jnp.float32(0), *(x.norm for x in run.outcomes)]))
