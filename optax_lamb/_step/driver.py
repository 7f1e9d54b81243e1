"""The `init` and `update` that all of our optimizers share."""

from collections.abc import Callable, Collection, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from optax_lamb._analysis.contents import tagged
from optax_lamb._base import checks, leaf_options
from optax_lamb._base.leaf_options import Layout, PerLeaf
from optax_lamb._base.randomness import salt
from optax_lamb._base.trees import Params
from optax_lamb._engine.parts import BufferPart, MasterPart
from optax_lamb._engine.ratios import RatioPart
from optax_lamb._math.array_types import dtype_of, is_half
from optax_lamb._step.orders import TreeResult, run
from optax_lamb._step.rule import Rule
from optax_lamb._step.skipping import Skip
from optax_lamb._step.stages import Leaf, Stages
from optax_lamb._storage.masters import NO_STEP, MasterCodec
from optax_lamb._tree.paths import Tree


def drive(
    rule_at: Callable[[Array], Rule],
    buffers: BufferPart,
    masters: MasterPart | None = None,
    ratios: RatioPart | None = None,
    decay_mask: PerLeaf = None,
    codec_without_masters: MasterCodec | None = None,
) -> optax.GradientTransformationExtraArgs:
    """The optimizer that, after `count` steps, takes the next one by the rule `rule_at(count)`.

    Its state is that of `buffers`, paired with that of any `ratios`, inside that of any `masters`.
    Without masters, its updates stay in full precision, unless a codec is given to round them.
    """
    codec = masters.codec if masters else codec_without_masters

    def init(params: Tree) -> Tree:
        tree = Params(params)
        leaf_options.mask(tree, decay_mask, "mask")  # To refuse a bad mask early.
        state = (buffers.init(tree), ratios.init(tree)) if ratios else buffers.init(tree)
        return masters.init(tree, state) if masters else state

    def update(updates: Tree, state: Tree, params: Tree = None, **_: object) -> tuple[Tree, Tree]:
        tree, skip = required_params(params, updates), Skip.offered_to(state)
        grads = tree.gradients(updates)

        residuals, seed = masters.read(tree, state) if masters else ({}, None)
        inner = state.inner_state if masters else state
        buffer_state, ratio_state = checks.state(inner, tuple) if ratios else (inner, None)
        fields, dice = buffers.read(tree, buffer_state)
        rule = rule_at(buffer_state.count)
        mask = leaf_options.mask(tree, decay_mask, "mask")
        decaying = {name for name in mask if mask[name] and rule.weight_decay is not None}
        layouts = ratios.read(tree, ratio_state, decaying) if ratios else {}

        stages = Stages(rule, codec, seed, buffers.codec, dice)
        results = step_leaves(stages, tree, grads, skip, residuals, fields, decaying, layouts)

        inner = buffers.write(tree, buffer_state, results)
        if ratios:
            inner = inner, ratios.write(tree, ratio_state, results)
        state = masters.write(tree, state, results, inner) if masters else inner
        return updates_tree(tree, results, updates, codec), state

    return optax.GradientTransformationExtraArgs(init, update)


def required_params(params: Tree, grads: Tree) -> Params:
    """Optax lets a caller leave `params` out of `update`, but a step needs them."""
    if params is None and jax.tree.leaves(grads):
        raise ValueError("`params` is missing. Call `update(grads, state, params)`.")
    return Params(params)


def step_leaves(
    stages: Stages,
    tree: Params,
    grads: Mapping[str, Array],
    skip: Skip,
    residuals: Mapping[str, Array] = {},
    buffer_fields: Mapping[str, Mapping[str, Array]] = {},
    decaying: Collection[str] = (),
    layouts: Mapping[str, Layout] = {},
) -> TreeResult:
    """Steps each leaf that has a gradient. Those that have a layout get a trust ratio."""
    codec, leaves = stages.master_codec, {}
    seed, dice = stages.master_seed, stages.buffer_dice
    for name, grad in grads.items():
        param = tree.floats[name]
        if codec and is_half(param):
            _check_update_dtype(codec.update_dtype, name, dtype_of(param))
        leaves[name] = Leaf(
            param,
            grad,
            residuals.get(name),
            tuple(field[name] for field in buffer_fields.values()),
            master_salt=None if seed is None else salt(name, "param"),
            buffer_salts=() if dice is None else tuple(salt(name, x) for x in buffer_fields),
            decays=name in decaying,
            layout=layouts.get(name),
        )
    results = run(stages.replace(skip=skip.flag), leaves)
    for name, leaf in leaves.items():
        new = results.leaves[name]
        skip.report_handled((leaf.residual, leaf.buffers), (new.residual, new.buffers))
        if codec and is_half(leaf.value):
            if codec.option:  # It keeps a master, or rounds without bias.
                results.leaves[name] = new = new._replace(update=tagged(new.update))
            skip.report_handled(NO_STEP, new.update)
    return results


def updates_tree(tree: Params, results: TreeResult, grads: Tree, codec: MasterCodec | None) -> Tree:
    """What `update` returns.

    With a master codec these are final updates, so every leaf must have one. Without, another
    transform follows, and a leaf that took no step gets None.
    """
    updates = {name: x.update for name, x in results.leaves.items()}
    if codec is None:
        return tree.unflatten(updates)
    return tree.complete_updates(updates, grads, codec.update_dtype)


def _check_update_dtype(update_dtype: np.dtype | None, name: str, dtype: np.dtype) -> None:
    if update_dtype not in (None, jnp.float32, dtype):
        raise ValueError(
            f"`update_dtype` is {update_dtype}, but leaf '{name}' is {dtype}. Use None or float32."
        )
