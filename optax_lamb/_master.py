"""The wrapper that gives master weights to any optimizer."""

import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import DTypeLike

from optax_lamb._base.arrays import dtype_of, is_16bit, on_device, wide_dtype, widen
from optax_lamb._base.formulas import Scalar
from optax_lamb._base.leaf_options import showing_dtypes
from optax_lamb._base.randomness import Key
from optax_lamb._base.trees import Params, Tree, is_absent
from optax_lamb._format import MasterWeightsState
from optax_lamb._narrow_moments import NarrowMoments
from optax_lamb._state.options import MasterOptions, Options, listening
from optax_lamb._step.driver import MasterManager, required_params, step_leaves, updates_tree
from optax_lamb._step.rule import Rule, Stages, Values
from optax_lamb._step.skipping import Skip
from optax_lamb._storage.masters import decode_master


class _GivenSteps(Rule):
    """The inner optimizer has worked out the steps already. They arrive as `x.grad`."""

    def step(self, x: Values, ratio: Scalar) -> Array:
        return x.grad


def with_master_weights(
    inner: optax.GradientTransformation,
    *,
    storage: str | None = "float32",
    update_dtype: DTypeLike | None = None,
    key: Key = 0,
    dither: bool = True,
    moment_dtype: DTypeLike | None = None,
    moments: Sequence[str] = ("mu", "nu", "trace"),
) -> optax.GradientTransformationExtraArgs:
    """Runs any optimizer in float32 on the bfloat16 and float16 leaves of a model:

        master = param + residual
        master = master + inner(float32(grad), master)
        update = round(master) - param
        residual = master - (param + update)

    Weights that are loaded, pruned or projected after `init` are kept: a residual that cannot
    belong to one is dropped. Put every transform that changes updates inside `inner`: one that is
    chained after the wrapper would never reach the master, and is refused. Leaves that are not
    floating point, and leaves whose gradient is None, stay as they are.

    Args:
        inner: The optimizer. It sees the masters and widened gradients.
        storage: `"float32"` keeps the residual in 4 bytes per 16-bit parameter,
            `"split"` in 2, and `"split8"` in 1, rounded without bias. `"stochastic"` keeps none and
            rounds each new weight without bias. None keeps none and rounds to nearest, which loses
            small steps.
        update_dtype: The dtype of the updates of 16-bit leaves: by default their own,
            or float32, with which a parameter always lands on its rounded master.
        key: An integer or a PRNG key that seeds stochastic rounding.
        dither: True makes the parameters follow even a small move of their masters, on average:
            each position moves on to the next 16-bit value at a threshold of its own. With
            `"float32"` the masters stay exact; with `"split"` and `"split8"` they start up to half
            a ULP from the parameters. False rounds to nearest, so a pretrained model lags behind
            its masters in a short or slow run. It has no effect without a residual.
        moment_dtype: bfloat16 keeps the inner optimizer's moments in 2 bytes each, rounded without
            bias, for leaves of any dtype. `inner` sees them in float32.
        moments: The fields of the inner state that hold those moments, in any nesting. Counts,
            settings and copies of the weights are never narrowed. `init` warns if no field matches.

    >>> tx = optax_lamb.with_master_weights(optax.sgd(2**-12))
    >>> params = grads = jnp.ones(1, jnp.bfloat16)
    >>> updates, state = tx.update(grads, tx.init(params), params)
    >>> params = optax.apply_updates(params, updates)
    >>> float(params[0]), float(optax_lamb.master_params(state, params)[0])
    (1.0, 0.999755859375)
    """
    masters = MasterManager(storage, update_dtype, key, dither, argument="storage")
    narrow_moments = NarrowMoments(moment_dtype, moments, key)
    usual = allow_missing_gradients(optax.with_extra_args_support(inner))
    lookahead = allow_missing_gradients(_on_fast_gradients(optax.with_extra_args_support(inner)))

    def init(params: Tree) -> MasterWeightsState:
        tree = Params(params)
        residuals = masters.first_residuals(tree)
        weights = tree.unflatten(_first_masters(masters, tree, residuals))
        with showing_dtypes(tree), listening() as heard:
            inner_state = inner.init(weights)
        if any(map(is_16bit, tree.floats.values())):
            _warn_of_overridden_options(masters.options, [options for _, options in heard])
        return masters.init(tree, narrow_moments.store(inner_state, params), residuals)

    def update(
        updates: Tree, state: Tree, params: Tree = None, **extra: object
    ) -> tuple[Tree, Tree]:
        tx = usual
        if isinstance(params, optax.LookaheadParams) and not isinstance(updates, type(params)):
            # `optax.lookahead` has gradients for its fast parameters, and updates for both sets.
            tx, updates = lookahead, optax.LookaheadParams(updates, updates)
        tree, skip = required_params(params, updates), Skip.offered_to(state)
        grads = tree.gradients(updates)
        residuals, seed = masters.read(tree, state)
        inner_state = narrow_moments.decode(state.inner_state, params)

        grads = {k: jnp.asarray(x, wide_dtype(dtype_of(tree.floats[k]))) for k, x in grads.items()}
        weights = tree.floats | {
            name: decode_master(masters.codec, param, residuals.get(name))
            for name, param in tree.floats.items()
            if is_16bit(param)
        }
        with showing_dtypes(tree):
            arguments = tree.unflatten(grads), inner_state, tree.unflatten(weights)
            steps, inner_state = tx.update(*arguments, **extra)
        steps, inner_state = narrow_moments.encode(
            steps, inner_state, state.inner_state, params, state.rounding_step
        )

        steps = tree.gradients(steps, "inner optimizer's update")
        stages = Stages(_GivenSteps(), masters.codec, seed)
        results = step_leaves(stages, tree, steps, skip, residuals)
        state = masters.write(tree, state, results, inner_state)
        return updates_tree(tree, results, updates, masters.codec), state

    return optax.GradientTransformationExtraArgs(init, update)


def _first_masters(masters: MasterManager, tree: Params, residuals: dict[str, Array]) -> Tree:
    """The full-precision weights for the inner optimizer's `init`, or their shapes.

    They include any dither, which an optimizer that keeps the first weights would take for a move.
    """

    def master(name: str, param: Array) -> Array | jax.ShapeDtypeStruct:
        if isinstance(param, jax.ShapeDtypeStruct):
            return param.update(dtype=wide_dtype(param.dtype))
        if not is_16bit(param):
            return param
        if name in residuals and masters.codec.dithers_at_start:
            return decode_master(masters.codec, on_device(param), residuals[name])
        return widen(param)

    return {name: master(name, param) for name, param in tree.floats.items()}


def _warn_of_overridden_options(own: MasterOptions, inner_options: list[Options]) -> None:
    """Our optimizers inside the wrapper see only float32 leaves, so they keep no masters."""
    for inner in inner_options:
        if not isinstance(inner, MasterOptions):
            continue
        for option, value in inner.chosen().items():
            if value != getattr(own, option):
                argument = inner.argument if option == "storage" else option
                warnings.warn(
                    f"`{argument}={value!r}` does nothing here, because an outer "
                    f"`with_master_weights` keeps the masters. Give that `{option}={value!r}`.",
                    stacklevel=3,
                )


def _on_fast_gradients(
    inner: optax.GradientTransformationExtraArgs,
) -> optax.GradientTransformationExtraArgs:
    """`inner`, taking gradients for both fields of `optax.LookaheadParams` and using one."""

    def update(
        updates: Tree, state: Tree, params: Tree = None, **extra: object
    ) -> tuple[Tree, Tree]:
        return inner.update(updates.fast, state, params, **extra)

    return inner._replace(update=update)


def allow_missing_gradients(
    inner: optax.GradientTransformationExtraArgs,
) -> optax.GradientTransformationExtraArgs:
    """`inner` gets zeros for such a leaf. Its update and new state for that leaf are discarded."""

    def update(
        updates: Tree, state: Tree, params: Tree = None, **extra: object
    ) -> tuple[Tree, Tree]:
        treedef: Any = jax.tree.structure(updates, is_leaf=is_absent)
        grads, weights = map(treedef.flatten_up_to, (updates, params))
        is_missing = [g is None and w is not None for g, w in zip(grads, weights, strict=True)]
        if not any(is_missing):
            return inner.update(updates, state, params, **extra)

        def mirrors_params(tree: Tree) -> bool:
            return treedef == jax.tree.structure(tree, is_leaf=is_absent)

        def substituted(tree: Tree, substitute: Tree) -> Tree:
            """`tree`, with the leaves of `substitute` wherever a gradient is missing."""
            if not mirrors_params(tree):  # Such as a count.
                return tree
            rows = zip(is_missing, *map(treedef.flatten_up_to, (substitute, tree)), strict=True)
            return treedef.unflatten([other if missing else own for missing, other, own in rows])

        with_zeros = substituted(updates, optax.tree.zeros_like(params))
        steps, new_state = inner.update(with_zeros, state, params, **extra)
        new_state = jax.tree.map(substituted, new_state, state, is_leaf=mirrors_params)
        return substituted(steps, updates), new_state

    return optax.GradientTransformationExtraArgs(inner.init, update)
