"""The order of a step's work: forwards, and then backwards while the leaves are stepped."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from optax_lamb._analysis.dependence import Leaves
from optax_lamb._base.arrays import in_memory_of, is_on_host, on_device
from optax_lamb._base.formulas import Scalar, shrink_factor
from optax_lamb._base.trees import Tree
from optax_lamb._base.xla_hints import together
from optax_lamb._clipping import rescaled
from optax_lamb._layerwise import keys
from optax_lamb._layerwise.batches import Values
from optax_lamb._layerwise.forward import up_to_last_stage
from optax_lamb._layerwise.optimizer import Optimizer, Part
from optax_lamb._layerwise.passes import Passes
from optax_lamb._layerwise.scans import ScanPasses
from optax_lamb._layerwise.stages import Piece, Plan, Stage
from optax_lamb._layerwise.streaming import Arrays, Stack, Stacks, Update, scan_layers
from optax_lamb._layerwise.traffic import Traffic
from optax_lamb._step.schedules import plain_norm


class Report(NamedTuple):
    """What a step of `layerwise` says about itself.

    Attributes:
        loss: The mean over the micro-batches and the replicas, before the step.
        aux: None without `has_aux`. With `micro_batches`, it is stacked on a new first axis.
        grad_norm: The norm of all trained leaves' gradients, before any clipping.
        skipped: Whether nothing has changed, because the loss or a gradient was not finite.
        partial: Whether only some leaves were stepped, because the others' were not finite.
    """

    loss: Array
    aux: Tree
    grad_norm: Array
    skipped: Array
    partial: Array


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
    traffic: Traffic

    def take(self, weights: Values, state: Arrays) -> tuple[Values, Arrays, Report]:
        """The new weights and state, each in its old memory. The report's aux is a list."""
        common = {k: on_device(x) for k, x in state.items() if self.optimizer.is_common(k)}
        run, report = self._take(_Run(weights, state | common, []))
        new = run.weights | run.state | self.traffic.sent
        weights, state = ({k: in_memory_of(new[k], x[k]) for k in x} for x in (weights, state))
        return weights, state, report

    def _take(self, run: _Run) -> tuple[_Run, Report]:
        batches, factors, traffic = self.passes.batches, self.passes.loss_factors, self.traffic
        values = up_to_last_stage(self.plan, self.passes, traffic, batches.values, self.offload)
        loss_value, *aux_values = self.plan.program.results
        seeds = jnp.ones(batches.count) if factors is None else factors
        seeds = seeds.astype(self.plan.program.types[loss_value].dtype)

        def through_last(piece: Piece, inputs: Values, seeds: Array, is_stepping: bool) -> Tree:
            gradients = {loss_value: seeds} if loss_value in piece.outputs else {}
            coming = self._coming(len(self.plan.stages) - 1, values, run, is_stepping)
            work = functools.partial(self.passes.backward, piece)
            return traffic.during(work, (inputs, gradients), coming)

        # The last stage gives the loss and its own gradients at once. Without the barrier, XLA
        # might leave the loss or the aux till the end, and keep a copy of the head for them.
        last = self.plan.stages[-1]
        inputs, _ = traffic.load(last.whole_inputs(last.forward, values))
        found = through_last(last.forward, inputs, seeds, self.max_norm is None)
        gradients, outputs = together(*found)
        losses = jnp.where(seeds == 0, 0, seeds * outputs[loss_value])
        loss = batches.mean_over_replicas(losses.mean())
        verdict = _Verdict(~jnp.isfinite(loss))

        if self.max_norm is not None:  # A first backward pass only measures the gradients.
            norm = _total_norm(self._backward(values, inputs, gradients, run, None))
            is_bad = verdict.is_bad | ~jnp.isfinite(norm)
            verdict = _Verdict(is_bad, [shrink_factor(norm, self.max_norm)])
            # The second pass depends on the first, so XLA can neither merge nor overlap them.
            needed = last.whole_inputs(last.backward, values)
            inputs, seeds = traffic.load(needed, jnp.where(is_bad, 0, seeds))
            gradients, _ = through_last(last.backward, inputs, seeds, True)
        old_state, run = run.state, self._backward(values, inputs, gradients, run, verdict)
        if self.max_norm is None:
            norm = _total_norm(run)

        skips = [x.is_skipped.ravel() for x in run.outcomes if x.is_skipped is not None]
        are_skipped = jnp.concatenate(skips) if skips else verdict.is_bad
        skipped, partial = are_skipped.all(), are_skipped.any() & ~are_skipped.all()
        state = run.state | self.optimizer.advance(old_state, skipped, self.extra_args)
        report = Report(loss, [outputs[x] for x in aux_values], norm, skipped, partial)
        return _Run(keys.for_next_step(run.weights, skipped), state, []), report

    def _backward(
        self, values: Values, inputs: Values, gradients: Values, run: _Run, verdict: _Verdict | None
    ) -> _Run:
        """Goes on from the last stage's inputs and gradients. With no verdict, it only measures."""

        def through(stage: Stage, inputs: Values, gradients: Values) -> tuple[Values, _Run]:
            if stage.scan and stage.backward.outputs:
                scan = ScanPasses(self.passes, stage, stage.scan, values | inputs)
                return self._through_scan(scan, gradients, run, verdict)
            if stage.backward.outputs:
                gradients, _ = self.passes.backward(stage.backward, inputs, gradients)
            return gradients, _Run({}, {}, [])

        for index, stage in reversed(list(enumerate(self.plan.stages))):
            if stage is not self.plan.stages[-1]:
                if stage.scan:  # Or the arrays would take up room until the whole scan has ended.
                    gradients = self.traffic.finish_sending(gradients)
                needed = stage.whole_inputs(stage.backward, values)
                inputs, gradients = self.traffic.load(needed, gradients)
                coming = self._coming(index, values, run, verdict is not None)
                work = functools.partial(through, stage)
                gradients, changes = self.traffic.during(work, (inputs, gradients), coming)
                run = _merged(run, changes)
            for depth, leaves in self.optimizer.by_depth(stage.finished).items():
                grads = {x: gradients[x] for x in leaves if x in gradients}
                gradients = {k: x for k, x in gradients.items() if k not in grads}
                if verdict is None:
                    changes = _Run({}, {}, [self._measured(grads)])
                elif depth:
                    changes = self._step_stacks(leaves, depth, grads, run, verdict)
                else:
                    changes = self._step_leaves(leaves, inputs, grads, run, verdict)
                # The next stage waits for this step, so that gradients cannot pile up.
                changes, gradients = together(changes, gradients)
                for new, old in zip(changes[:2], run[:2], strict=True):
                    moved = (k for k in new if is_on_host(old[k]) and not is_on_host(new[k]))
                    self.traffic.send({k: new[k] for k in moved})
                run = _merged(run, changes)
        return run

    def _coming(self, index: int, values: Values, run: _Run, is_stepping: bool) -> Arrays:
        """What should arrive during a stage: the next one's inputs, and what this one will step."""
        stage, following = self.plan.stages[index], self.plan.stages[index - 1]
        coming: Arrays = following.whole_inputs(following.backward, values) if index else {}
        if is_stepping and (leaves := self.optimizer.by_depth(stage.finished).get(None)):
            part = self.optimizer.part(leaves, is_stacked=False)
            coming |= {x: run.weights[x] for x in self._moving(part)}
            coming |= {k: run.state[k] for k in part.entries if k in run.state}
        return coming

    def _through_scan(
        self, scan: ScanPasses, gradients: Values, run: _Run, verdict: _Verdict | None
    ) -> tuple[Values, _Run]:
        """The new gradients, and the changes."""
        if verdict is None or not scan.stage.streamed:

            def measure(index: Array, weights: Arrays, grads: Arrays, state: Arrays) -> Tree:
                return {}, {}, self._measured(grads)

            gradients, _, _, outcome = scan.backward(gradients, Update({}, {}, measure))
            changes = _Run({}, {}, [outcome])
        else:
            part = self.optimizer.part(scan.stage.streamed, is_stacked=True)
            update = self._update_of_layers(part, run, verdict)
            gradients, *updated = scan.backward(gradients, update)
            changes = _changes_of_layers(part, run, *updated)
        # A carry has a gradient even if its first value needs none.
        return {k: x for k, x in gradients.items() if k in self.plan.active}, changes

    def _step_leaves(
        self, leaves: list[int], inputs: Values, grads: Arrays, run: _Run, verdict: _Verdict
    ) -> _Run:
        """Steps leaves that are not stacked. Some are among the `inputs` of the stage."""
        part = self.optimizer.part(leaves, is_stacked=False)
        changed, others = part.read(run.state)
        weights = self.traffic.at_hand({x: inputs.get(x, run.weights[x]) for x in leaves})
        grads, outcome, skip = self._judged(part, grads, verdict)
        others, extra_args = keys.apart((others, self.extra_args), part.leaves[0])
        state = others | self.traffic.at_hand(changed)
        weights, state = part.step(weights, grads, state, skip, extra_args)
        moved = {x: weights[x] for x in self._moving(part)}
        return _Run(moved, part.written(run.state, state), [outcome])

    def _step_stacks(
        self, leaves: list[int], depth: int, grads: Arrays, run: _Run, verdict: _Verdict
    ) -> _Run:
        """Steps stacked leaves whose gradients are whole, one layer at a time."""
        part = self.optimizer.part(leaves, is_stacked=True)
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
