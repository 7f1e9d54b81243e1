"""Master weights: their state, and the wrapper that gives them to any optimizer."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from optax_lamb._backend.passes import Outcome
from optax_lamb._math.rounding import step_seed, wide_dtype
from optax_lamb._optim.driver import Gathered, drive, new_field
from optax_lamb._store import STORAGES, decode_master
from optax_lamb._tree import Params, Tree, checks, dtype_of, is_half
from optax_lamb._tree.paths import is_absent


class MasterWeightsState(NamedTuple):
    """The state of `with_master_weights`, and so of `lamb`, `adamw` and `momentum_sgd`.

    Attributes:
        residual: Shaped like the parameters. float32: `master - param`. int16 (`"split"`): the
            same in float32 steps, positive away from zero. int8 (`"split8"`): the same in 256ths of
            the gap between 16-bit values. None: the leaf has no master.
        rounding_step: int32. The number of steps taken, which seeds stochastic rounding.
        inner_state: The state of the inner optimizer.

    >>> params = {"half": jnp.ones(2, jnp.bfloat16), "full": jnp.ones(2)}
    >>> optax_lamb.lamb(1e-3).init(params).residual
    {'full': None, 'half': Array([0., 0.], dtype=float32)}
    """

    residual: Tree
    rounding_step: Array
    inner_state: Any


class Masters:
    """The `Part` for a `MasterWeightsState`. `argument` is what the user knows `storage` as."""

    def __init__(self, storage: str | None, update_dtype: Any, key: Any, argument: str) -> None:
        if not isinstance(storage, str | None) or storage not in STORAGES:
            raise ValueError(f"`{argument}` must be one of {tuple(STORAGES)}; got {storage!r}.")
        dtype = checks.dtype("update_dtype", update_dtype, ("float32", "bfloat16", "float16"))
        self.codec, self._key, self._argument = STORAGES[storage](dtype), checks.key(key), argument

    def init(self, tree: Params) -> MasterWeightsState:
        return MasterWeightsState(new_field(tree, self._dtype_for), jnp.zeros((), jnp.int32), None)

    def read(self, into: Gathered, state: MasterWeightsState) -> MasterWeightsState:
        checks.state(state, MasterWeightsState)
        residuals = into.tree.buffers(state.residual, "residual", self._dtype_for, self._describe)
        for name, leaf in into.leaves.items():
            leaf.residual, dtype = residuals.get(name), dtype_of(leaf.value)
            is_rounded = is_half(leaf.value) and leaf.grad is not None
            if is_rounded and self.codec.update_dtype not in (None, jnp.float32, dtype):
                raise ValueError(
                    f"`update_dtype` is {self.codec.update_dtype}, but leaf '{name}' is {dtype}. "
                    "Use None or float32."
                )
        into.step.master_codec = self.codec
        if self.codec.is_random:
            into.step.seeds["param"] = step_seed(self._key, state.rounding_step)
        return state

    def write(self, tree: Params, state: Any, outcome: Outcome) -> MasterWeightsState:
        residual = tree.refill(state.residual, {k: x.residual for k, x in outcome.results.items()})
        return MasterWeightsState(residual, optax.safe_increment(state.rounding_step), None)

    def _dtype_for(self, param: Array) -> np.dtype | None:
        return self.codec.residual_dtype if is_half(param) else None

    def _describe(self, dtype: np.dtype | None) -> str:
        names = [repr(k) for k, x in STORAGES.items() if str(x.residual_dtype) == str(dtype)]
        return f"{dtype} ({self._argument}={' or '.join(names)})" if names else str(dtype)


class _Foreign(NamedTuple):
    """The `Part` for any optimizer. It runs on the masters, and its steps go on as gradients."""

    inner: optax.GradientTransformationExtraArgs

    def init(self, tree: Params) -> Any:
        with tree.shown_to_masks():
            return self.inner.init(tree.unflatten({k: _widened(x) for k, x in tree.floats.items()}))

    def read(self, into: Gathered, state: Any) -> Any:
        tree, leaves, step, extra_args = into
        weights, grads = dict(tree.floats), {}
        for name, leaf in leaves.items():
            if is_half(leaf.value):
                weights[name] = decode_master(step.master_codec, leaf, step.skip)
            if leaf.grad is not None:
                grads[name] = jnp.asarray(leaf.grad, wide_dtype(dtype_of(leaf.value)))
        with tree.shown_to_masks():
            arguments = tree.unflatten(grads), state, tree.unflatten(weights)
            updates, state = self.inner.update(*arguments, **extra_args)
        steps = tree.gradients(updates, "inner optimizer's update")
        for name, leaf in leaves.items():
            leaf.grad = steps.get(name)
        return state

    def write(self, tree: Params, state: Any, outcome: Outcome) -> Any:
        return state


def _allow_missing(
    inner: optax.GradientTransformationExtraArgs,
) -> optax.GradientTransformationExtraArgs:
    """Lets any optimizer take None for a gradient, as this package's do.

    It is given zeros instead, and that leaf's update and state are then discarded.
    """

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        treedef: Any = jax.tree.structure(updates, is_leaf=is_absent)
        grads, weights = map(treedef.flatten_up_to, (updates, params))
        missing = [g is None and w is not None for g, w in zip(grads, weights, strict=True)]
        if not any(missing):
            return inner.update(updates, state, params, **extra)

        def mirrors_params(tree: Tree) -> bool:
            return treedef == jax.tree.structure(tree, is_leaf=is_absent)

        def replace_missing(tree: Tree, substitute: Tree) -> Tree:
            if not mirrors_params(tree):
                return tree
            rows = zip(missing, *map(treedef.flatten_up_to, (substitute, tree)), strict=True)
            return treedef.unflatten([other if gone else own for gone, other, own in rows])

        filled = replace_missing(updates, optax.tree.zeros_like(params))
        steps, new_state = inner.update(filled, state, params, **extra)
        new_state = jax.tree.map(replace_missing, new_state, state, is_leaf=mirrors_params)
        return replace_missing(steps, updates), new_state

    return optax.GradientTransformationExtraArgs(inner.init, update)


def _widened(leaf: Any) -> Any:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf.update(dtype=wide_dtype(leaf.dtype))
    return jnp.asarray(leaf, jnp.float32) if is_half(leaf) else leaf


def with_master_weights(
    inner: optax.GradientTransformation,
    *,
    storage: str | None = "float32",
    update_dtype: Any = None,
    key: Any = 0,
) -> optax.GradientTransformationExtraArgs:
    """Runs any optimizer in float32 on the bfloat16 and float16 leaves of a model:

        master = param + residual
        master = master + inner(float32(grad), master)
        update = round(master) - param
        residual = master - (param + update)

    Weights that are loaded, pruned or projected after `init` are kept: a residual that would round
    one to another value is dropped. Put every transform that changes updates inside `inner`: one
    that is chained after the wrapper never reaches the master. Leaves that are not floating point,
    and leaves whose gradient is None, stay as they are.

    Args:
        inner: The optimizer. It sees the masters and widened gradients.
        storage: `"float32"` keeps the residual in 4 bytes per half-precision parameter,
            `"split"` in 2, and `"split8"` in 1, rounded without bias. `"stochastic"` keeps none and
            rounds each new weight without bias. None keeps none and rounds to nearest, which loses
            small steps.
        update_dtype: The dtype of the updates of half-precision leaves: by default their own,
            or float32, with which a parameter lands on the nonzero value nearest its master.
        key: An integer or a PRNG key that seeds stochastic rounding.

    >>> tx = optax_lamb.with_master_weights(optax.sgd(2**-12))
    >>> params = grads = jnp.ones(1, jnp.bfloat16)
    >>> updates, state = tx.update(grads, tx.init(params), params)
    >>> params = optax.apply_updates(params, updates)
    >>> float(params[0]), float(optax_lamb.master_params(state, params)[0])
    (1.0, 0.999755859375)
    """
    masters = Masters(storage, update_dtype, key, "storage")
    inner = optax.with_extra_args_support(inner)

    def on_fast(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        return inner.update(updates.fast, state, params, **extra)

    both = inner, optax.GradientTransformationExtraArgs(inner.init, on_fast)
    tx, ahead = (drive(_Foreign(_allow_missing(x)), masters=masters) for x in both)

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        pair = optax.LookaheadParams  # It has gradients for one half, and updates for both.
        if isinstance(params, pair) and not isinstance(updates, pair):
            return ahead.update(pair(updates, updates), state, params, **extra)
        return tx.update(updates, state, params, **extra)

    return optax.GradientTransformationExtraArgs(tx.init, update)
