"""Master weights: their state, and the wrapper that gives them to any optimizer."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from optax_lamb._backend.fusion import widen_exactly, zeros_like
from optax_lamb._backend.passes import Outcome
from optax_lamb._math.rounding import random_bits, salt, step_seed, wide_dtype
from optax_lamb._optim.driver import Gathered, drive, new_field
from optax_lamb._store import STORAGES, MasterCodec, decode_master
from optax_lamb._tree import Leaf, Params, Tree, boxes, checks, dtype_of, is_half
from optax_lamb._tree.leaf import on_device
from optax_lamb._tree.paths import is_absent

# Within the `init` of `with_master_weights`, the `Masters` that keeps the half-precision leaves'.
_WRAPPER: ContextVar["Masters | None"] = ContextVar("wrapper", default=None)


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

    def __init__(
        self, storage: str | None, update_dtype: Any, key: Any, argument: str, dither: bool = False
    ) -> None:
        if not isinstance(storage, str | None) or storage not in STORAGES:
            raise ValueError(f"`{argument}` must be one of {tuple(STORAGES)}; got {storage!r}.")
        dtype = checks.dtype("update_dtype", update_dtype, ("float32", "bfloat16", "float16"))
        self.codec, self._key, self._argument = STORAGES[storage](dtype), checks.key(key), argument
        self._dither = checks.switch("dither", dither)
        if dither and self.codec.residual_dtype is None:
            kept = tuple(name for name, x in STORAGES.items() if x.residual_dtype is not None)
            raise ValueError(
                f"`dither` starts the residuals at random, but `{argument}={storage!r}` keeps "
                f"none. Leave `dither` out, which 'stochastic' does not need, or use one of {kept}."
            )
        given = {
            "storage": storage,
            "update_dtype": None if dtype is None else dtype.name,
            "dither": self._dither,
        }
        defaults = {"storage": "float32", "update_dtype": None, "dither": False}
        self._chosen = {option: x for option, x in given.items() if x != defaults[option]}

    def init(self, tree: Params) -> MasterWeightsState:
        if wrapper := _WRAPPER.get():
            self._warn_if_overridden(wrapper)
        if self._dither:
            self._warn_if_dither_lacks_values(tree)
            residual = boxes.for_nnx_optimizer(tree.unflatten(self._dithered_residuals(tree)))
        else:
            residual = new_field(tree, self._dtype_for)
        return MasterWeightsState(residual, jnp.zeros((), jnp.int32), None)

    def first_masters(self, tree: Params) -> dict[str, Any]:
        """The full-precision weights that `init` starts from, or their shapes."""
        masters = {name: _widened(x) for name, x in tree.floats.items()}
        for name, residual in (self._dithered_residuals(tree) if self._dither else {}).items():
            if not _is_shape(param := tree.floats[name]):
                masters[name] = decode_master(self.codec, Leaf(on_device(param), residual=residual))
        return masters

    def _dithered_residuals(self, tree: Params) -> dict[str, Array]:
        seed, residuals = step_seed(self._key, jnp.zeros((), jnp.int32)), {}
        for name, param in tree.floats.items():
            if is_half(param):
                param = jnp.zeros_like(param) if _is_shape(param) else param
                residuals[name] = _dithered(
                    self.codec, on_device(param), seed + salt(name, "dither")
                )
        return residuals

    def _warn_if_dither_lacks_values(self, tree: Params) -> None:
        shapes = [k for k, x in tree.floats.items() if is_half(x) and _is_shape(x)]
        if shapes and self.codec.residual_dtype == jnp.float32:
            warnings.warn(
                f"`dither` does nothing for leaf '{shapes[0]}': a float32 residual depends on its "
                "value, and `init` got only its shape. Call `init` on the loaded weights, or under "
                "`jax.eval_shape` if you need no values.",
                stacklevel=2,
            )

    @contextlib.contextmanager
    def overriding(self, tree: Params) -> Iterator[None]:
        """Around an inner optimizer's `init`, so that it can warn of options that it cannot use."""
        keeps_masters = any(map(is_half, tree.floats.values()))
        token = _WRAPPER.set(self if keeps_masters else _WRAPPER.get())
        try:
            yield
        finally:
            _WRAPPER.reset(token)

    def _warn_if_overridden(self, wrapper: "Masters") -> None:
        for option, value in self._chosen.items():
            if option not in wrapper._chosen or wrapper._chosen[option] != value:
                own = self._argument if option == "storage" else option
                warnings.warn(
                    f"`{own}={value!r}` does nothing here, because an outer `with_master_weights` "
                    f"keeps the masters. Give that `{option}={value!r}`.",
                    stacklevel=2,
                )

    def read(self, into: Gathered, state: MasterWeightsState) -> MasterWeightsState:
        checks.state(state, MasterWeightsState)
        describe = functools.partial(describe_residual, argument=self._argument)
        residuals = into.tree.buffers(state.residual, "residual", self._dtype_for, describe)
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


def describe_residual(dtype: np.dtype | None, argument: str) -> str:
    """For a message: the dtype, and the values of the option `argument` that give it."""
    names = [repr(k) for k, x in STORAGES.items() if str(x.residual_dtype) == str(dtype)]
    return f"{dtype} ({argument}={' or '.join(names)})" if names else str(dtype)


@functools.partial(jax.jit, static_argnums=0)
def _dithered(codec: MasterCodec, param: Array, seed: Array) -> Array:
    noise = zeros_like(param, jnp.uint32) + random_bits(seed, param.shape)  # Sharded like `param`.
    return codec.dither(widen_exactly(param), noise, param.dtype)


class _Foreign(NamedTuple):
    """The `Part` for any optimizer. It runs on the masters, and its steps go on as gradients."""

    inner: optax.GradientTransformationExtraArgs
    masters: Masters

    def init(self, tree: Params) -> Any:
        # Some optimizers keep the first weights, and would take the dither for a move.
        weights = tree.unflatten(self.masters.first_masters(tree))
        with tree.shown_to_masks(), self.masters.overriding(tree):
            return self.inner.init(weights)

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


def _is_shape(leaf: Any) -> bool:
    return isinstance(leaf, jax.ShapeDtypeStruct)


def _widened(leaf: Any) -> Any:
    if _is_shape(leaf):
        return leaf.update(dtype=wide_dtype(leaf.dtype))
    return jnp.asarray(leaf, jnp.float32) if is_half(leaf) else leaf


def with_master_weights(
    inner: optax.GradientTransformation,
    *,
    storage: str | None = "float32",
    update_dtype: Any = None,
    key: Any = 0,
    dither: bool = False,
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
        key: An integer or a PRNG key that seeds stochastic rounding and `dither`.
        dither: True starts each master at a random point among those that round to its parameter.
            Use it for pretrained 16-bit weights: without it, a parameter stays where it is until
            its master has moved by half a gap, so the model lags behind in a short or slow run.
            It needs a residual, and with `"float32"`, `init` must be given the loaded weights.

    >>> tx = optax_lamb.with_master_weights(optax.sgd(2**-12))
    >>> params = grads = jnp.ones(1, jnp.bfloat16)
    >>> updates, state = tx.update(grads, tx.init(params), params)
    >>> params = optax.apply_updates(params, updates)
    >>> float(params[0]), float(optax_lamb.master_params(state, params)[0])
    (1.0, 0.999755859375)
    """
    masters = Masters(storage, update_dtype, key, "storage", dither)
    inner = optax.with_extra_args_support(inner)

    def on_fast(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        return inner.update(updates.fast, state, params, **extra)

    both = inner, optax.GradientTransformationExtraArgs(inner.init, on_fast)
    tx, ahead = (drive(_Foreign(_allow_missing(x), masters), masters=masters) for x in both)
    pair = optax.LookaheadParams  # It has gradients for one half, and updates for both.

    def init(params: Tree) -> MasterWeightsState:
        state = tx.init(params)
        if dither and isinstance(params, pair):  # Its halves start equal, so their masters must.
            fast = state.residual.fast
            return state._replace(residual=pair(fast, jax.tree.map(jnp.copy, fast)))
        return state

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        if isinstance(params, pair) and not isinstance(updates, pair):
            return ahead.update(pair(updates, updates), state, params, **extra)
        return tx.update(updates, state, params, **extra)

    return optax.GradientTransformationExtraArgs(init, update)
