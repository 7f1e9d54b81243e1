"""Carrying a run over to another optimizer's state."""

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from optax_lamb._math.rounding import narrow, widen
from optax_lamb._optim import options
from optax_lamb._optim.loss_scaling import LossScaleState
from optax_lamb._optim.master import MasterWeightsState
from optax_lamb._optim.matching import REMEDY, Slots, is_packed, match, unpacked
from optax_lamb._optim.roles import INJECTED, Role, is_schedule, role_of
from optax_lamb._optim.sgd import MomentumSgdState
from optax_lamb._optim.states import Slot, find
from optax_lamb._optim.trust import TrustRatioState, logged_ratios
from optax_lamb._optim.weights import half_leaves, master_of, moved_along, stored
from optax_lamb._store import pack_nearest, unpack
from optax_lamb._tree import Leaf, Params, Tree, boxes, checks, dtype_of, is_half
from optax_lamb._tree.leaf import is_trainable, on_device, placed_like
from optax_lamb._tree.paths import Path, name_of, with_paths


def convert_state(
    state: Any, params: Tree, tx: Any, *, param_dtype: Any = None
) -> tuple[Tree, Any]:
    """Carries a run over to the optimizer `tx`, and returns the new `(params, state)`.

    Whatever the old optimizer had learned arrives: counts, moments, masters and the wrappers'
    states, with their shardings, rounded to nearest if `tx` stores fewer bits. Anything that `tx`
    has no place for is an error, and so is a moment that `state` lacks. A wrapper that only `tx`
    has starts afresh, and so does a master, with `dither` if `tx` has it. There is a warning if a
    schedule must start again, if a setting in the state overrules that of `tx`, or if the loss
    scale moves.

    A state does not record its other options, so give `tx` the same betas and rates as before.

    Args:
        state: That of one of our optimizers in any storage, or of Optax's, inside any wrappers.
        params: The parameters that go with `state`. Do not cast them first.
        tx: The new optimizer. One of Optax's converts to itself, or to ours with the same rule.
        param_dtype: float32, bfloat16 or float16. The half-precision leaves move to it, with all
            the bits of their masters that it and `tx` can keep.

    >>> params = grads = jnp.ones(2, jnp.bfloat16)
    >>> old = optax.lamb(1e-3)
    >>> _, state = old.update(grads, old.init(params), params)
    >>> params, state = optax_lamb.convert_state(state, params, optax_lamb.lamb(1e-3))
    >>> int(optax.tree.get(state, "count")), optax.tree.get(state, "mu").dtype.name
    (1, 'float32')
    """
    if not hasattr(tx, "init"):
        raise TypeError(f"`tx` must be the new optimizer itself; got a {type(tx).__name__}.")
    dtype = checks.dtype("param_dtype", param_dtype, ("float32", "bfloat16", "float16"))
    run = _Conversion(state, params, tx, dtype)
    new_leaves = run.carry_masters()
    run.carry_arrays(new_leaves)
    run.mend_what_depends_on_options()
    return run.result(new_leaves)


class _Conversion:
    """Fills in `values`, the new state's arrays by their position in `new`, one at a time."""

    def __init__(self, state: Any, params: Tree, tx: Any, dtype: np.dtype | None) -> None:
        self.state, self.params, self.tx, self.dtype = state, params, tx, dtype
        self.tree, self.half = Params(params, allow_quantized=True), half_leaves(state, params)
        if dtype not in (None, jnp.float32) and not self.half:
            warnings.warn(
                "`param_dtype` moves half-precision leaves, and `params` has none. Cast them, "
                "convert, and then give the float32 weights to `set_master_params`.",
                stacklevel=3,
            )
        floats = {name: on_device(x) for name, x in self.tree.floats.items()}
        self.target = jax.eval_shape(self._init_and_take_notes, floats)
        self.new, self.old = unpacked(self.target, params), unpacked(state, params)
        self.pairs = match(
            _with_optax_sgd_as_ours(self.old, self.new, state),
            self.new,
            set(self.tree.paths.values()),
        )

        @jax.jit
        def fresh(floats: dict[str, Array]) -> dict[int, Any]:
            """XLA drops the rest of `init`, so there is never a third whole state."""
            arrays = enumerate(unpacked(self._init(floats), params))
            return {at: x for at, (slot, x) in arrays if self._needs_init(at, slot)}

        self.values = fresh(floats)

    def _init(self, floats: dict[str, Array]) -> Any:
        if self.dtype is not None:
            floats = {
                k: narrow(widen(x), self.dtype) if is_half(x) else x for k, x in floats.items()
            }
        return self.tx.init(self.tree.unflatten(self.tree.leaves | floats))

    def _init_and_take_notes(self, floats: dict[str, Array]) -> Any:
        with options.listening() as note_on:
            state = self._init(floats)
        noted = ((slot.part, note_on(x)) for slot, x in unpacked(state, self.params))
        self.notes = {part: note for part, note in noted if note is not None}
        return state

    def _needs_init(self, at: int, slot: Slot) -> bool:
        if role_of(slot) is Role.RESIDUAL:
            return slot.path in self.half and self._starts_a_master(self.half[slot.path])
        return at not in self.pairs or role_of(slot) is Role.SETTING  # To compare it.

    def _starts_a_master(self, leaf: Leaf) -> bool:
        return leaf.residual is None and self._dtype_for(leaf) == dtype_of(leaf.value)

    def _dtype_for(self, leaf: Leaf) -> np.dtype:
        return dtype_of(leaf.value) if self.dtype is None else self.dtype

    def carry_masters(self) -> dict[Path, Leaf]:
        """Returns each half-precision leaf as it is stored from now on."""
        places = {x.path: at for at, (x, _) in enumerate(self.new) if role_of(x) is Role.RESIDUAL}
        if stray := [self.new[at][0] for path, at in places.items() if path not in self.half]:
            raise ValueError(
                f"`tx` keeps {stray[0]}, which `params` lacks. Wrap the whole optimizer."
            )
        homeless = self.half.keys() - _leaves_with_a_storage(self.target)
        for slot, _ in self.old:  # A float32 parameter can hold its whole master.
            if role_of(slot) is Role.RESIDUAL and slot.path in homeless and self.dtype != "float32":
                raise ValueError(f"`tx` has no place for the state's {slot}. {REMEDY}")

        neighbours, leaves = {(slot.path, np.shape(x)): x for slot, x in self.old[::-1]}, {}
        for path, leaf in self.half.items():
            at = places.get(path)
            types = self._dtype_for(leaf), None if at is None else self.new[at][1].dtype
            if self._starts_a_master(leaf):  # As `tx` starts it, which may be with dither.
                param, residual = leaf.value, None if at is None else self.values[at]
            elif types == (dtype_of(leaf.value), dtype_of(leaf.residual)):
                param, residual = leaf.value, _cast(on_device(leaf.residual), types[1])
            else:
                param, residual = stored(name_of(path), master_of(leaf), *types)
                param = placed_like(param, leaf.value)
            if at is not None:  # It goes where the rest of that leaf's state was.
                model = neighbours.get((path, np.shape(param)), leaf.value)
                residual = self.values[at] = placed_like(residual, model)
            leaves[path] = Leaf(param, residual=residual)
        return leaves

    def carry_arrays(self, new_leaves: dict[Path, Leaf]) -> None:
        for at, (slot, like) in enumerate(self.new):
            if at in self.pairs:
                source = self.old[self.pairs[at]][1]
                if is_packed(slot, like) and slot.field == "nu":
                    continue  # It went into one array with `mu`.
                value = placed_like(self._converted(at), source)
                if role_of(slot) is Role.SETTING:
                    self._warn_if_overruled(slot, value, self.values[at])
                self.values[at] = value
            leaf = new_leaves.get(slot.path)
            if role_of(slot) is Role.COPY and leaf and np.shape(leaf.value) == like.shape:
                copy, master = self.values[at], master_of(leaf)
                # A copy from `init` is one of the parameter, but should be one of the master.
                origin = master_of(self.half[slot.path]) if at in self.pairs else on_device(copy)
                self.values[at] = placed_like(moved_along(on_device(copy), origin, master), copy)
            if slot.kind is TrustRatioState and slot.field == "leaf_ids":
                self._carry_logged_ratios(at)

    def _converted(self, at: int) -> Array:
        (slot, like), (old_slot, x) = self.new[at], self.old[self.pairs[at]]
        if is_packed(slot, like):
            return _packed(on_device(x), on_device(self.old[self.pairs[at + 1]][1]))
        x = _moment(on_device(x), slot.field) if is_packed(slot, x) else on_device(x)
        if (old_slot.kind, slot.kind) == (optax.TraceState, MomentumSgdState):
            x = widen(x) * self._rate_in_trace(slot)
        found = _cast(x, like.dtype)
        can_overflow = like.dtype == jnp.float16 and not checks.is_traced(found)
        if can_overflow and (jnp.isinf(found) & jnp.isfinite(x)).any():
            raise ValueError(f"The state's {slot} is too large for float16. Keep it wider.")
        return found

    def _rate_in_trace(self, slot: Slot) -> Any:
        """Optax's trace leaves the rate out. With the next step's rate in, that step agrees."""
        if slot.part not in self.notes:
            raise ValueError(
                f"Cannot tell the rate for {slot}. Pass a `tx` whose `init` is not jitted."
            )
        rule = self.notes[slot.part].rule(on_device(self._value(slot.part, "count")))
        if rule.lr_in_momentum and find(self.target, INJECTED):
            raise ValueError(
                "An injected rate cannot be put into the trace of `optax.sgd`. Give `momentum_sgd` "
                "`lr_in_momentum=False`, which is Optax's rule."
            )
        return rule.rate if rule.lr_in_momentum else 1.0

    def _value(self, part: Path, field: str) -> Any:
        return self.values[self._positions[part, field]]

    @functools.cached_property
    def _positions(self) -> dict[tuple[Path, str], int]:
        return {(slot.part, slot.field): at for at, (slot, _) in enumerate(self.new)}

    def _warn_if_overruled(self, slot: Slot, kept: Array, wanted: Array) -> None:
        schedule = (*slot.part, "hyperparams_states", *slot.path)
        is_scheduled = any(other.place[: len(schedule)] == schedule for other, _ in self.new)
        if is_scheduled or checks.is_traced(kept) or np.array_equal(kept, wanted):
            return
        name = slot.path[-1] if slot.path else slot.field
        warnings.warn(
            f"The state keeps `{name}` at {np.asarray(kept)!s}, though `tx` was given "
            f"{np.asarray(wanted)!s}. To change it, use `optax.tree.set(state, {name}=...)`.",
            stacklevel=4,
        )

    def _carry_logged_ratios(self, at: int) -> None:
        """They are matched by the leaves' names, which `leaf_ids` at this position stands for."""
        if logs := find(self.state, TrustRatioState):
            ratios, _ = logged_ratios(jax.tree.map(on_device, logs), self.values[at])
            self.values[self._positions[self.new[at][0].part, "ratios"]] = ratios

    def mend_what_depends_on_options(self) -> None:
        for at, (slot, _) in enumerate(self.new):
            note = self.notes.get(slot.part)
            if (slot.kind, slot.field) == (LossScaleState, "scale") and note:
                self.values[at] = _within(self.values[at], *note)
            is_scheduled = slot.kind is MomentumSgdState and note and note.is_scheduled
            is_lost = role_of(slot) is Role.COUNT and at not in self.pairs
            if is_lost and (is_scheduled or is_schedule(slot.kind)):
                warnings.warn(
                    f"The old state does not count its steps, so {slot} starts its schedule at 0. "
                    "To go on from step n, give `tx` the schedule `lambda t: schedule(t + n)`.",
                    stacklevel=3,
                )

    def result(self, new_leaves: dict[Path, Leaf]) -> tuple[Tree, Any]:
        leaves = {self.tree.paths[name]: x for name, x in self.tree.leaves.items()}
        leaves |= {path: leaf.value for path, leaf in new_leaves.items()}
        state = boxes.refilled(self.target, [self.values[at] for at in sorted(self.values)])
        return boxes.refilled(self.params, list(leaves.values())), boxes.boxed_like(
            state, self.state
        )


def _with_optax_sgd_as_ours(old: Slots, new: Slots, state: Any) -> Slots:
    """Renames each trace of `optax.sgd` whose leaf goes to a `momentum_sgd`."""

    def is_sgd(x: Any) -> bool:
        """A rate follows the trace, and nothing else. In `optax.lars` the rate comes first."""
        rates = optax.EmptyState, optax.ScaleByScheduleState
        is_pair = type(x) is tuple and len(x) == 2
        return is_pair and isinstance(x[0], optax.TraceState) and isinstance(x[1], rates)

    parts = {(*path, "0") for path, x in with_paths(state, is_sgd) if is_sgd(x)}
    names = {slot.name for slot, _ in new}

    def renamed(slot: Slot) -> Slot:
        ours = slot._replace(kind=MomentumSgdState)
        return (
            ours if slot.part in parts and ours.name in names and slot.name not in names else slot
        )

    return [(renamed(slot), x) for slot, x in old]


def _leaves_with_a_storage(state: Any) -> set[Path]:
    """Those that one of our optimizers steps. If it keeps no master, the user has chosen so."""
    trees = [x.residual for x in find(state, MasterWeightsState)]
    trees += [x.trace for x in find(state, MomentumSgdState)]
    pairs = (pair for tree in trees for pair in with_paths(tree))
    return {path for path, x in pairs if not isinstance(x, optax.MaskedNode)}


def _within(scale: Array, lowest: Any, highest: Any) -> Array:
    if checks.is_traced(lowest) or checks.is_traced(highest):  # Injected, so the state's own hold.
        return scale
    bounded = placed_like(jnp.clip(on_device(scale), lowest, highest).astype(scale.dtype), scale)
    if not checks.is_traced(bounded) and float(bounded) != float(scale):
        warnings.warn(
            f"The loss scale moves from {float(scale):g} to {float(bounded):g}, the nearest that "
            "`tx` allows.",
            stacklevel=4,
        )
    return bounded


@functools.partial(jax.jit, static_argnums=1)
def _cast(x: Array, dtype: Any) -> Array:
    """A new array even if `x` has that dtype, so that either state may be donated."""
    return narrow(widen(x), dtype) if is_trainable(x) else x


@functools.partial(jax.jit, static_argnums=1)
def _moment(x: Array, field: str) -> Array:
    return unpack(x)[field == "nu"] if x.dtype == np.uint16 else narrow(widen(x), jnp.float32)


@jax.jit
def _packed(mu: Array, nu: Array) -> Array:
    return pack_nearest(_moment(mu, "mu"), _moment(nu, "nu"))
