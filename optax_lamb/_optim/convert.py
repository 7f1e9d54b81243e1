"""Carrying a run over to another optimizer's state."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from optax_lamb._math.rounding import narrow, widen
from optax_lamb._optim.master import MasterWeightsState
from optax_lamb._optim.matching import INJECTED, is_packed, match, unpacked
from optax_lamb._optim.sgd import MomentumSgdState, rules_by_leaf
from optax_lamb._optim.states import Slot, find
from optax_lamb._optim.trust import TrustRatioState, logged_ratios
from optax_lamb._optim.weights import half_leaves, is_residual, master_of
from optax_lamb._store import BY_RESIDUAL, pack_nearest, unpack
from optax_lamb._tree import Leaf, Params, Tree, boxes, dtype_of
from optax_lamb._tree.leaf import is_trainable, on_device, placed_like

_OURS = (MasterWeightsState, MomentumSgdState)


def convert_state(state: Any, params: Tree, tx: Any) -> tuple[Tree, Any]:
    """Carries a run over to the optimizer `tx`, and returns the new `(params, state)`.

    `state` may be in any storage, or from `optax.lamb`, `optax.adamw` or `optax.sgd`, inside any
    wrappers. Counts, moments, masters, the wrappers' states and shardings come along, rounded to
    nearest if `tx` stores fewer bits. A wrapper that only `tx` has starts afresh, and so does
    a master, with `dither` if `tx` has it. Anything that `tx` has no place for is an error, and so
    is a moment that `state` lacks.

    A state does not record its options, so give `tx` the same betas and rates as before.

    >>> params = grads = jnp.ones(2, jnp.bfloat16)
    >>> old = optax.lamb(1e-3)
    >>> _, state = old.update(grads, old.init(params), params)
    >>> params, state = optax_lamb.convert_state(state, params, optax_lamb.lamb(1e-3))
    >>> int(optax.tree.get(state, "count")), optax.tree.get(state, "mu").dtype.name
    (1, 'float32')
    """
    if not hasattr(tx, "init"):
        raise TypeError(f"`tx` must be the new optimizer itself; got a {type(tx).__name__}.")
    tree, half = Params(params, allow_quantized=True), half_leaves(state, params)
    floats = {name: on_device(x) for name, x in tree.floats.items()}

    def init(floats: dict[str, Array]) -> Any:
        return tx.init(tree.unflatten(tree.leaves | floats))

    with rules_by_leaf() as rules:
        target = jax.eval_shape(init, floats)
    wanted, old = unpacked(target, params), unpacked(state, params)
    if rules and _is_of_optax_sgd(state):
        old = [(_as_momentum(slot), x) for slot, x in old]
    else:
        rules = {}
    sources = match(old, wanted, has_masters=bool(find(target, _OURS)))

    # Only what is new is made: XLA drops the rest of `init`.
    mastered = {path for path, leaf in half.items() if leaf.residual is not None}
    recoded = {
        i for i, (slot, _) in enumerate(wanted) if is_residual(slot) and slot.path in mastered
    }
    new = set(range(len(wanted))) - sources.keys() - recoded

    @jax.jit
    def pick(floats: dict[str, Array]) -> dict[int, Any]:
        return {i: x for i, (_, x) in enumerate(unpacked(init(floats), params)) if i in new}

    values, logs = pick(floats), find(state, TrustRatioState)
    count = jnp.zeros((), jnp.int32)
    for i, (slot, like) in enumerate(wanted):
        if is_packed(slot, like):
            if slot.field == "mu":
                pair = on_device(sources[i]), on_device(sources[i + 1])
                values[i] = placed_like(_packed(*pair), sources[i])
        elif i in sources and is_packed(slot, sources[i]):
            moment = _moment(on_device(sources[i]), slot.field, like.dtype)
            values[i] = placed_like(moment, sources[i])
        elif i in sources:
            is_scaled = slot.field == "trace" and slot.path in rules
            factor = _rate_in_trace(rules[slot.path](count), target) if is_scaled else None
            values[i] = placed_like(_cast(on_device(sources[i]), factor, like.dtype), sources[i])
        if slot.field == "count":  # It comes just before its trace.
            count = on_device(values[i])
        if logs and slot.kind is TrustRatioState and slot.field == "ratios":
            values[i] = logged_ratios(jax.tree.map(on_device, logs), values[i + 1])[0]

    places = {slot.path: i for i, (slot, _) in enumerate(wanted) if is_residual(slot)}
    neighbours = {(slot.path, np.shape(x)): x for slot, x in old[::-1]}
    leaves = {tree.paths[name]: x for name, x in tree.leaves.items()}
    if stray := [wanted[i][0] for path, i in places.items() if path not in half]:
        raise ValueError(f"`tx` keeps {stray[0]}, which `params` lacks. Wrap the whole optimizer.")
    for path, leaf in half.items():
        dtype = wanted[places[path]][1].dtype if path in places else None
        if path in mastered:
            param, residual = _recoded(jax.tree.map(on_device, leaf), dtype)
        else:  # It starts as `tx` starts it, which may be with dither.
            param, residual = None, values[places[path]] if path in places else None
        leaves[path] = leaf.value if param is None else placed_like(param, leaf.value)
        if path in places:
            model = neighbours.get((path, residual.shape), leaf.value)
            values[places[path]] = placed_like(residual, model)
    filled = boxes.refilled(target, [values[i] for i in sorted(values)])
    return boxes.refilled(params, list(leaves.values())), boxes.boxed_like(filled, state)


def _is_of_optax_sgd(state: Any) -> bool:
    """Whether a rate follows each trace, and nothing else. In `optax.lars` the rate comes first."""

    def is_sgd(x: Any) -> bool:
        rates = optax.EmptyState, optax.ScaleByScheduleState
        is_pair = type(x) is tuple and len(x) == 2
        return is_pair and isinstance(x[0], optax.TraceState) and isinstance(x[1], rates)

    found = [x for x in jax.tree.leaves(state, is_leaf=is_sgd) if is_sgd(x)]
    return 0 < len(found) == len(find(state, optax.TraceState))


def _as_momentum(slot: Slot) -> Slot:
    return slot._replace(kind=MomentumSgdState) if slot.kind is optax.TraceState else slot


def _rate_in_trace(rule: Any, target: Any) -> Any:
    """Optax's trace leaves the rate out. With the next step's rate in, that step is the same."""
    if rule.lr_in_momentum and find(target, INJECTED):
        raise ValueError(
            "An injected rate cannot be put into the trace of `optax.sgd`. Give `momentum_sgd` "
            "`lr_in_momentum=False`, which is Optax's rule."
        )
    return rule.rate if rule.lr_in_momentum else None


@functools.partial(jax.jit, static_argnums=2)
def _cast(x: Array, factor: Any, dtype: Any) -> Array:
    if not is_trainable(x):
        return x
    return narrow(widen(x) if factor is None else widen(x) * factor, dtype)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _moment(x: Array, field: str, dtype: Any) -> Array:
    return narrow(unpack(x)[field == "nu"] if x.dtype == np.uint16 else widen(x), dtype)


@jax.jit
def _packed(mu: Array, nu: Array) -> Array:
    return pack_nearest(_moment(mu, "mu", jnp.float32), _moment(nu, "nu", jnp.float32))


@functools.partial(jax.jit, static_argnums=1)
def _recoded(leaf: Leaf, dtype: Any) -> tuple[Array | None, Any]:
    """The new parameter, or None if it stays, and a residual of `dtype`."""
    if dtype_of(leaf.residual) is dtype:
        return None, leaf.residual
    return BY_RESIDUAL[dtype].store(master_of(leaf), leaf.value.dtype)
