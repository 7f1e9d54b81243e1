"""The `init` and `update` that all of our optimizers share."""

from collections.abc import Callable

import jax
import optax
from jax import Array

from optax_lamb._engine.buffers import BufferPart
from optax_lamb._engine.masters import MasterPart, NoMasterState
from optax_lamb._engine.ratios import RatioPart
from optax_lamb._engine.rule import Rule
from optax_lamb._engine.step import step_leaves, updates_tree
from optax_lamb._store import Skip
from optax_lamb._tree import Params, Tree, checks, per_leaf
from optax_lamb._tree.per_leaf import PerLeaf


def drive(
    rule_at: Callable[[Array], Rule],
    masters: MasterPart | NoMasterState,
    buffers: BufferPart,
    ratios: RatioPart | None = None,
    decay_mask: PerLeaf = None,
) -> optax.GradientTransformationExtraArgs:
    """The optimizer that, after `count` steps, takes the next one by the rule `rule_at(count)`.

    Its state is that of `masters` around an inner state. The inner state is that of `buffers`, or
    with `ratios`, a pair of the two.
    """

    def init(params: Tree) -> Tree:
        tree = Params(params)
        buffer_state = buffers.init(tree)
        per_leaf.mask(tree, decay_mask, "mask")  # To refuse a bad mask early.
        return masters.init(tree, (buffer_state, ratios.init(tree)) if ratios else buffer_state)

    def update(updates: Tree, state: Tree, params: Tree = None, **_: object) -> tuple[Tree, Tree]:
        tree = required_params(params, updates)
        grads = tree.gradients(updates)

        stored_masters, inner_state = masters.read(tree, state)
        buffer_state, ratio_state = (
            checks.state(inner_state, tuple) if ratios else (inner_state, None)
        )
        stored_buffers = buffers.read(tree, buffer_state)
        rule = rule_at(buffer_state.count)
        mask = per_leaf.mask(tree, decay_mask, "mask")
        decaying = frozenset(name for name in mask if mask[name] and rule.weight_decay is not None)
        layouts = ratios.read(tree, ratio_state, decaying) if ratios else None

        skip = Skip.offered_to(state)
        results = step_leaves(
            rule, tree, grads, skip, stored_masters, stored_buffers, decaying, layouts
        )

        inner_state = buffers.write(tree, buffer_state, results)
        if ratios:
            inner_state = inner_state, ratios.write(tree, ratio_state, results)
        state = masters.write(tree, state, results, inner_state)
        return updates_tree(tree, results, updates, masters.codec), state

    return optax.GradientTransformationExtraArgs(init, update)


def required_params(params: Tree, grads: Tree) -> Params:
    """Optax lets a caller leave `params` out of `update`, but a step needs them."""
    if params is None and jax.tree.leaves(grads):
        raise ValueError("`params` is missing. Call `update(grads, state, params)`.")
    return Params(params)
