"""The one driver of all optimizers: it gathers the leaves, steps them, and writes the state."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from optax_lamb._backend.fusion import zeros_like
from optax_lamb._backend.passes import Outcome, run
from optax_lamb._math.rounding import salt, step_seed
from optax_lamb._optim.rule import Rule, Step
from optax_lamb._store import NO_STEP, BufferCodec, MasterCodec, Skip
from optax_lamb._tree import Leaf, Params, Tree, boxes, checks, is_half


class Gathered(NamedTuple):
    """What one call of `update` works on. The parts fill in `leaves` and `step`."""

    tree: Params
    leaves: dict[str, Leaf]
    step: Step
    extra_args: dict[str, Any]


class Part(Protocol):
    """Keeps one part of an optimizer's state."""

    def init(self, tree: Params) -> Any: ...

    def read(self, into: Gathered, state: Any) -> Any:
        """Checks the state and gathers from it. Returns the state to give to `write`."""

    def write(self, tree: Params, state: Any, outcome: Outcome) -> Any: ...


class Buffers(NamedTuple):
    """The `Part` for a rule, whose state is a `kind` of named tuple: `count`, then the buffers."""

    kind: Any
    rule: Callable[[Array], Rule]  # Of the number of steps taken.
    mask: Any  # False where a leaf does not decay.
    codec: BufferCodec
    key: Any
    seeds_from_one: bool = False  # How the steps are numbered for stochastic rounding.

    def check(self, tree: Params) -> None:
        """Refuses leaves that the rule cannot serve."""

    def init(self, tree: Params) -> Any:
        self.check(tree)
        tree.mask(self.mask, "mask")
        buffers = (new_field(tree, dtype_for) for dtype_for in self._dtypes().values())
        return self.kind(jnp.zeros((), jnp.int32), *buffers)

    def read(self, into: Gathered, state: Any) -> Any:
        (tree, leaves, step, _), fields = into, checks.state(state, self.kind)._fields[1:]
        self.check(tree)
        step.rule, step.fields, step.buffer_codec = self.rule(state.count), fields, self.codec
        stored = [tree.buffers(getattr(state, x), x, of) for x, of in self._dtypes().items()]
        for name, decays in tree.mask(self.mask, "mask").items():
            leaves[name].buffers = tuple(field[name] for field in stored)
            leaves[name].decays = decays and step.rule.decay is not None
        if self.codec.is_random:
            number = optax.safe_increment(state.count) if self.seeds_from_one else state.count
            step.seeds |= dict.fromkeys(fields, step_seed(self.key, number))
        return state

    def write(self, tree: Params, state: Any, outcome: Outcome) -> Any:
        new = {name: x.buffers for name, x in outcome.results.items()}
        fields = (tree.refill(x, {k: new[k][i] for k in new}) for i, x in enumerate(state[1:]))
        return self.kind(optax.safe_increment(state.count), *fields)

    def _dtypes(self) -> dict[str, Callable[[Array], np.dtype]]:
        """What gives the dtype of each buffer, by its name."""
        names = enumerate(self.kind._fields[1:])
        return {name: functools.partial(self.codec.dtype_for, index=i) for i, name in names}


def new_field(tree: Params, dtype_for: Callable[[Array], np.dtype | None]) -> Tree:
    kept = {name: x for name, x in tree.floats.items() if dtype_for(x) is not None}
    zeros = {name: zeros_like(x, dtype_for(x)) for name, x in kept.items()}
    return boxes.for_nnx_optimizer(tree.unflatten(zeros))


def drive(
    *parts: Part, masters: Part | None = None, codec: MasterCodec | None = None
) -> optax.GradientTransformationExtraArgs:
    """The state is that of the one part, or a tuple for several, inside that of `masters`.

    A `codec` that needs no state may stand in for `masters`.
    """

    def nested(states: list[Any], outer: Any) -> Any:
        inner = tuple(states) if parts[1:] else states[0]
        return outer._replace(inner_state=inner) if masters else inner

    def init(params: Tree) -> Any:
        tree = Params(params)
        return nested([part.init(tree) for part in parts], masters and masters.init(tree))

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        if params is None and jax.tree.leaves(updates):
            raise ValueError("`params` is missing. Call `update(grads, state, params)`.")
        tree, skip = Params(params), Skip.of(state)
        grads, step = tree.gradients(updates), Step(Rule(), skip.flag, {}, master_codec=codec)
        leaves = {name: Leaf(x, grads.get(name)) for name, x in tree.floats.items()}
        into = Gathered(tree, leaves, step, extra)
        inner = masters.read(into, state).inner_state if masters else state
        given = zip(parts, checks.state(inner, tuple) if parts[1:] else [inner], strict=True)
        states = [(part, part.read(into, x)) for part, x in given]
        leaves = {name: leaf for name, leaf in leaves.items() if leaf.grad is not None}
        for name, leaf in leaves.items():
            leaf.salts = {field: salt(name, field) for field in step.seeds}

        outcome = run(step, leaves)

        steps = {name: x.update for name, x in outcome.results.items()}
        for name, leaf in leaves.items():
            skip.done((leaf.residual, leaf.buffers), outcome.results[name][1:])
            if step.master_codec and is_half(leaf.value):
                skip.done(NO_STEP, steps[name])
        outer = masters and masters.write(tree, state, outcome)
        state = nested([part.write(tree, x, outcome) for part, x in states], outer)
        if step.master_codec is None:
            return tree.unflatten(steps), state
        return tree.all_updates(updates, steps, step.master_codec.update_dtype), state

    return optax.GradientTransformationExtraArgs(init, update)
