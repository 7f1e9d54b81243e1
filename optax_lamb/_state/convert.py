"""Carrying a run over to another optimizer's state, one array at a time."""

import functools
import warnings
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import DTypeLike

from optax_lamb._base import checks
from optax_lamb._base.arrays import (
    dtype_of,
    elementwise,
    is_16bit,
    is_on_host,
    is_traced,
    is_trainable,
    narrow,
    on_device,
    on_host,
    placed_like,
    widen,
)
from optax_lamb._base.formulas import Scalar
from optax_lamb._base.trees import Params, Path, Tree, is_variable, name_of, refilled, with_paths
from optax_lamb._format import LossScaleState, MasterWeightsState, MomentumSgdState, TrustRatioState
from optax_lamb._state import optax_names
from optax_lamb._state.access import (
    StoredWeight,
    logged_ratios,
    moved_along,
    store_weight,
    weights_16bit,
)
from optax_lamb._state.entries import (
    INJECTED,
    Entry,
    Role,
    describe,
    describe_moments_apart,
    find_substates,
    is_schedule,
)
from optax_lamb._state.matching import WRONG_TX, match
from optax_lamb._state.options import Options, ScaleBounds, SgdOptions, listening
from optax_lamb._storage.buffers import BufferCodec
from optax_lamb._storage.masters import MasterCodec
from optax_lamb._storage.registry import MOMENTS

_CALLER = 4  # The `stacklevel` of the code that called `convert_state`, for the warnings below.


def convert_state(
    state: Tree,
    params: Tree,
    tx: optax.GradientTransformation,
    *inputs: Tree,
    param_dtype: DTypeLike | None = None,
) -> tuple[Tree, Tree]:
    """Carries a run over to the optimizer `tx`, and returns the new `(params, state)`.

    Whatever the old optimizer had learned arrives: counts, moments, masters and the wrappers'
    states, with their shardings, rounded if `tx` stores fewer bits. Anything that `tx`
    has no place for is an error, and so is a moment that `state` lacks. A wrapper that only `tx`
    has starts afresh, and so does a master, with `dither` if `tx` has it. There is a warning if a
    schedule must start again, if a setting in the state overrules that of `tx`, or if the loss
    scale moves.

    A state does not record its other options, so give `tx` the same betas and learning rates as
    before.

    Args:
        state: That of one of our optimizers in any storage, or of Optax's, inside any wrappers.
        params: The parameters that go with `state`. Do not cast them first.
        tx: The new optimizer. One of Optax's converts to itself, or to ours with the same rule.
        inputs: If `tx` is a trainer of `layerwise`, the batch and the further arguments for its
            `init`. They may be shapes alone.
        param_dtype: float32, bfloat16 or float16. The 16-bit leaves move to it, with all
            the bits of their masters that it and `tx` can keep.

    Examples:
        >>> params = grads = jnp.ones(2, jnp.bfloat16)
        >>> old = optax.lamb(1e-3)
        >>> _, state = old.update(grads, old.init(params), params)
        >>> params, state = optax_lamb.convert_state(state, params, optax_lamb.lamb(1e-3))
        >>> int(optax.tree.get(state, "count")), optax.tree.get(state, "mu").dtype.name
        (1, 'float32')
    """
    if not hasattr(tx, "init"):
        raise TypeError(f"`tx` must be the new optimizer itself; got a {type(tx).__name__}.")
    if hasattr(tx, "step") != bool(inputs):
        raise TypeError(
            "Pass a batch after `tx` if it is a trainer of `layerwise`, and only then, as in "
            "`convert_state(state, params, trainer, batch)`."
        )
    conversion = _Conversion(state, params, tx, inputs, checks.dtype("param_dtype", param_dtype))
    weights = conversion.carry_masters()
    conversion.carry_arrays(weights)
    return conversion.result(weights)


class _Conversion:
    """Plans a conversion when it is made, and then fills in the new state's arrays.

    Attributes:
        old: The entries of the old state.
        new: The entries of the new state, with shapes in place of values.
        options: Those that the new optimizer announces, by the place of their sub-state.
        pairs: For the index of a new entry, that of the old one which fills it.
        arrays: The arrays of the new state so far, by their index in `new`.
        on_host: The indices of those that the new optimizer keeps in the host's memory.
    """

    def __init__(
        self,
        state: Tree,
        params: Tree,
        tx: optax.GradientTransformation,
        inputs: tuple[Tree, ...],
        dtype: np.dtype | None,
    ) -> None:
        self.state, self.params, self.tx, self.param_dtype = state, params, tx, dtype
        self.tree, self.leaves_16bit = (
            Params(params, allow_quantized=True),
            weights_16bit(state, params),
        )
        if dtype not in (None, jnp.float32) and not self.leaves_16bit:
            warnings.warn(
                "`param_dtype` moves 16-bit leaves, and `params` has none. Cast them, "
                "convert, and then give the float32 weights to `set_master_params`.",
                stacklevel=3,
            )
        self.inputs = inputs  # Only a trainer has any, and it fetches one layer at a time.
        floats = self.tree.floats if inputs else jax.tree.map(on_device, self.tree.floats)
        self.options: dict[Path, Options] = {}
        self.scale_bounds: list[ScaleBounds] = []  # A loss has one scale, so these need no place.
        self.on_host: set[int] = set()
        self.target, self.new = self._describe_new_state(floats)
        old = describe_moments_apart(state, params)
        self.old, self.optax_traces = _adopt_optax_traces(old, self.new, state)
        self.pairs = match(self.old, self.new, set(self.tree.paths.values()))
        self.arrays = self._arrays_from_init(floats)

    def carry_masters(self) -> dict[Path, StoredWeight]:
        """Fills in the residuals. Returns each 16-bit leaf as it is stored from now on."""
        places = {x.path: at for at, x in enumerate(self.new) if x.role is Role.RESIDUAL}
        self._check_places_of_masters(places)
        # For each leaf, the first array of the old state that has its path and its shape.
        neighbours = {(x.path, np.shape(x.value)): x.value for x in reversed(self.old)}
        weights = {}
        for path, old in self.leaves_16bit.items():
            weights[path] = new = self._stored_anew(path, old, places.get(path))
            if new.residual is not None:  # It is placed where the rest of its leaf's state was.
                model = neighbours.get((path, np.shape(new.param)), old.param)
                self.arrays[places[path]] = placed_like(new.residual, model)
                weights[path] = new._replace(residual=self.arrays[places[path]])
        return weights

    def carry_arrays(self, weights: dict[Path, StoredWeight]) -> None:
        """Fills in all the other arrays."""
        for at, entry in enumerate(self.new):
            if entry.holds_both_moments and entry.field == "nu":
                continue  # It has gone into one array with `mu`.
            options = self.options.get(entry.substate)
            if at in self.pairs:
                array = self._converted(at)
                if entry.role is Role.SETTING:
                    _warn_if_overruled(entry, array, self.arrays[at], self.new)
                self.arrays[at] = array
            elif entry.role is Role.COUNT:
                _warn_if_schedule_restarts(entry, options)

            if entry.role is Role.COPY and entry.path in weights:
                self._move_copy(at, weights[entry.path])
            elif (entry.kind, entry.field) == (TrustRatioState, "leaf_ids"):
                self._carry_logged_ratios(at)
            elif (entry.kind, entry.field) == (LossScaleState, "scale") and self.scale_bounds:
                self.arrays[at] = _loss_scale_within(self.scale_bounds[-1], self.arrays[at])

    def result(self, weights: dict[Path, StoredWeight]) -> tuple[Tree, Tree]:
        params = [
            weights[path].param if (path := self.tree.paths[name]) in weights else leaf
            for name, leaf in self.tree.leaves.items()
        ]
        arrays = [on_host(x) if at in self.on_host else x for at, x in sorted(self.arrays.items())]
        state = refilled(self.target, arrays)
        return refilled(self.params, params), _boxed_like(state, self.state)

    def _init(self, floats: dict[str, Array]) -> Tree:
        """`tx.init` on the parameters, in the dtypes that they will have."""
        if (dtype := self.param_dtype) is not None:
            cast = functools.partial(elementwise, lambda x: narrow(widen(x), dtype))
            floats = {k: cast(x) if is_16bit(x) else x for k, x in floats.items()}
        return self.tx.init(self.tree.unflatten(self.tree.leaves | floats), *self.inputs)

    def _describe_new_state(self, floats: dict[str, Array]) -> tuple[Tree, list[Entry]]:
        """The new state as shapes, and its entries. It also fills in `options`."""

        def init(floats: dict[str, Array]) -> Tree:
            # A jitted `init` would announce arrays of its own trace, or nothing if that is cached.
            with listening() as heard, jax.disable_jit():
                state = self._init(floats)
            entries = enumerate(describe_moments_apart(state, self.params))
            self.on_host = {at for at, x in entries if is_on_host(x.value)}
            substates = {id(x.value): x.substate for x in describe(state, self.params)}
            self.options.update(
                (substates[id(x)], options) for x, options in heard if id(x) in substates
            )
            self.scale_bounds += [x for _, x in heard if isinstance(x, ScaleBounds)]
            return state

        target = jax.eval_shape(init, floats)
        return target, describe_moments_apart(target, self.params)

    def _arrays_from_init(self, floats: dict[str, Array]) -> dict[int, Array]:
        """Those that the old state cannot fill, and the settings, which are only compared."""

        def is_needed(at: int, entry: Entry) -> bool:
            if entry.role is Role.RESIDUAL:
                return (
                    entry.path in self.leaves_16bit
                    and self.leaves_16bit[entry.path].residual is None
                )
            return at not in self.pairs or entry.role is Role.SETTING

        @jax.jit  # XLA drops the rest of `init`, so memory never holds a third whole state.
        def needed(floats: dict[str, Array]) -> dict[int, Array]:
            entries = enumerate(describe_moments_apart(self._init(floats), self.params))
            return {at: entry.value for at, entry in entries if is_needed(at, entry)}

        return needed(floats)

    def _new_dtype(self, weight: StoredWeight) -> np.dtype:
        return dtype_of(weight.param) if self.param_dtype is None else self.param_dtype

    def _check_places_of_masters(self, places: dict[Path, int]) -> None:
        for path, at in places.items():
            if path not in self.leaves_16bit:
                raise ValueError(
                    f"`tx` keeps {self.new[at]}, which `params` lacks. Wrap the whole optimizer."
                )
        if self.param_dtype == "float32":  # Then each parameter can hold its whole master.
            return
        homeless = self.leaves_16bit.keys() - _leaves_with_a_chosen_storage(self.target)
        for entry in self.old:
            if entry.role is Role.RESIDUAL and entry.path in homeless:
                raise ValueError(f"`tx` has no place for the state's {entry}. {WRONG_TX}")

    def _stored_anew(self, path: Path, old: StoredWeight, at: int | None) -> StoredWeight:
        """One weight in its new dtype and codec. `at` is the index of its new residual, if any."""
        codec = MasterCodec() if at is None else self.new[at].codec
        assert isinstance(codec, MasterCodec)
        dtype = self._new_dtype(old)
        is_same_dtype = dtype == dtype_of(old.param)
        # With no place for the master, the parameter stays. Rounding the master to nearest would
        # undo the dither, and with it much of what a short run has learned.
        if is_same_dtype and (old.residual is None or at is None):
            return StoredWeight(old.param, None if at is None else self.arrays[at], codec)
        if is_same_dtype and old.residual is not None and codec == old.codec:
            # It is copied, because either state may be donated.
            return old._replace(residual=elementwise(jnp.copy, old.residual))
        new = store_weight(name_of(path), old.master(), dtype, codec)
        if old.residual is None and new.residual is not None and at is not None:
            # A new master that lies exactly on its parameter starts as `tx` starts it, with dither.
            residuals = new.residual, self.arrays[at]
            residual = elementwise(lambda x, fresh: jnp.where(x == 0, fresh, x), *residuals)
            new = new._replace(residual=residual)
        return new._replace(param=placed_like(new.param, old.param))

    def _converted(self, at: int) -> Array:
        entry, source = self.new[at], self.old[self.pairs[at]]
        if entry.holds_both_moments:  # This is `mu`, and the next entry is `nu`.
            return _recode([source, self.old[self.pairs[at + 1]]], entry)
        if source.place not in self.optax_traces:
            return _recode([source], entry)
        count = on_device(self.arrays[self._index_of(entry.substate, "count")])
        is_injected = bool(find_substates(self.target, INJECTED))
        factor = _factor_for_trace(entry, self.options.get(entry.substate), count, is_injected)
        return _recode([source], entry, factor)

    def _index_of(self, substate: Path, field: str) -> int:
        return next(
            at for at, x in enumerate(self.new) if (x.substate, x.field) == (substate, field)
        )

    def _move_copy(self, at: int, weight: StoredWeight) -> None:
        """Keeps a copy of a 16-bit weight at its distance from the master."""
        copy = self.arrays[at]
        if np.shape(copy) == np.shape(weight.param):
            # A copy that comes from `init` should be at no distance.
            origin = self.leaves_16bit[self.new[at].path].master() if at in self.pairs else copy
            moved = elementwise(moved_along, copy, origin, weight.master())
            self.arrays[at] = placed_like(moved, copy)

    def _carry_logged_ratios(self, at: int) -> None:
        """Looks up each leaf's last ratio in the old logs, by the `leaf_ids` at this index."""
        logs = find_substates(self.state, TrustRatioState)
        if logs and self.arrays[at].ndim == 2:  # The stacked log of `layerwise` starts afresh.
            ratios, _ = logged_ratios(*jax.tree.map(on_device, (logs, self.arrays[at])))
            self.arrays[self._index_of(self.new[at].substate, "ratios")] = ratios


def _leaves_with_a_chosen_storage(state: Tree) -> set[Path]:
    """The leaves that one of our optimizers steps. If it keeps no master, the user chose that."""
    fields = [x.residual for x in find_substates(state, MasterWeightsState)]
    fields += [x.trace for x in find_substates(state, MomentumSgdState)]
    pairs = (pair for field in fields for pair in with_paths(field))
    return {path for path, x in pairs if not isinstance(x, optax.MaskedNode)}


def _boxed_like(state: Tree, old: Tree) -> Tree:
    """`state` in the variables of an `nnx.Optimizer`, if the `old` one was."""
    classes = {type(x).__name__ for x in jax.tree.leaves(old, is_leaf=is_variable)}
    if classes.isdisjoint({"OptArray", "OptVariable"}):
        return state
    from flax.nnx.training.optimizer import to_opt_state

    return to_opt_state(state)


def _recode(sources: Sequence[Entry], target: Entry, factor: Scalar | None = None) -> Array:
    """The array for `target`: the source's values times `factor`, placed as the source is.

    There is one source, or `mu` and `nu` for a target that holds both. The result is a new array
    even if nothing changes, so that either state may be donated.
    """
    # For each source, its codec, and its position among the buffers that the codec decodes.
    positions = [MOMENTS.index(x.field) if x.holds_both_moments else 0 for x in sources]
    readers = tuple(zip(map(_buffer_codec, sources), positions, strict=True))
    codec, dtype = _buffer_codec(target), target.value.dtype
    result, overflows = elementwise(
        lambda arrays: _recode_arrays(arrays, factor, readers, codec, dtype),
        [x.value for x in sources],
    )
    if overflows is not None and not is_traced(overflows) and overflows.any():
        raise ValueError(f"The state's {target} is too large for {dtype}. Keep it wider.")
    return placed_like(result, sources[0].value)


def _buffer_codec(entry: Entry) -> BufferCodec | None:
    return entry.codec if isinstance(entry.codec, BufferCodec) else None


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _recode_arrays(
    arrays: list[Array],
    factor: Scalar | None,
    readers: tuple[tuple[BufferCodec | None, int], ...],
    codec: BufferCodec | None,
    dtype: np.dtype,
) -> tuple[Array, Array | None]:
    """The new array, and whether a finite value became infinite, if `dtype` has a short range."""
    if readers[0][0] is None and not is_trainable(arrays[0]):
        return arrays[0], None
    values = tuple(
        reader.decode((x,))[position].astype(jnp.float32) if reader else widen(x)
        for (reader, position), x in zip(readers, arrays, strict=True)
    )
    if factor is not None:
        values = tuple(x * factor for x in values)
    (result,) = codec.store(values) if codec else (narrow(values[0], dtype),)
    if jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).maxexp < 128:
        return result, (~jnp.isfinite(result) & jnp.isfinite(values[0])).any()
    return result, None


def _adopt_optax_traces(
    old: list[Entry], new: list[Entry], old_state: Tree
) -> tuple[list[Entry], set[Path]]:
    """Gives our class to each trace of `optax.sgd` whose leaf goes to a `momentum_sgd`.

    Returns the old entries, and the places of those that have changed their class.
    """
    sgd_substates = {(*path, "0") for path, x in with_paths(old_state, _is_sgd) if _is_sgd(x)}
    wanted = {entry.name for entry in new}

    def is_adopted(entry: Entry) -> bool:
        as_ours = entry._replace(kind=MomentumSgdState)
        return (
            entry.substate in sgd_substates and as_ours.name in wanted and entry.name not in wanted
        )

    adopted = {entry.place for entry in old if is_adopted(entry)}
    return [x._replace(kind=MomentumSgdState) if x.place in adopted else x for x in old], adopted


def _factor_for_trace(
    trace: Entry, options: Options | None, count: Array, has_injected_options: bool
) -> Scalar | None:
    """The factor that turns the trace of `optax.sgd`, which has no learning rate, into `trace`.

    With the learning rate of the next step in it, both optimizers agree on that step.
    """
    if not isinstance(options, SgdOptions):
        raise ValueError(
            f"Cannot tell the learning rate for {trace}, because a wrapper has replaced the arrays "
            "that `momentum_sgd` made. Convert to `tx` without that wrapper first."
        )
    if not options.lr_in_momentum:
        return None
    if has_injected_options:
        raise ValueError(
            "An injected learning rate cannot be put into the trace of `optax.sgd`. Give "
            "`momentum_sgd` `lr_in_momentum=False`, which is Optax's rule."
        )
    return checks.rate_and_decay_at(count, options.learning_rate, 0.0)[0]


def _is_sgd(state: Tree) -> bool:
    """In `optax.sgd`, the learning rate follows the trace. In `optax.lars` it comes first."""
    rates = optax.EmptyState, optax.ScaleByScheduleState
    is_pair = type(state) is tuple and len(state) == 2
    return is_pair and isinstance(state[0], optax.TraceState) and isinstance(state[1], rates)


def _warn_if_overruled(setting: Entry, kept: Array, wanted: Array, entries: list[Entry]) -> None:
    """A setting in the old state goes on, and hides the value that the new optimizer was given."""
    # `optax.inject_hyperparams` works out a scheduled setting anew on each step.
    schedule = (*setting.substate, optax_names.INJECTED_SCHEDULES[1], *setting.path)
    is_scheduled = any(other.place[: len(schedule)] == schedule for other in entries)
    if is_scheduled or is_traced(kept) or np.array_equal(kept, wanted):
        return
    name = setting.path[-1] if setting.path else setting.field
    warnings.warn(
        f"The state keeps `{name}` at {np.asarray(kept)!s}, though `tx` was given "
        f"{np.asarray(wanted)!s}. To change it, use `optax.tree.set(state, {name}=...)`.",
        stacklevel=_CALLER,
    )


def _warn_if_schedule_restarts(count: Entry, options: Options | None) -> None:
    """For a count that the old state cannot fill."""
    is_scheduled_sgd = isinstance(options, SgdOptions) and options.is_scheduled
    if is_scheduled_sgd or is_schedule(count.kind):
        warnings.warn(
            f"The old state does not count its steps, so {count} starts its schedule at 0. "
            "To go on from step n, give `tx` the schedule `lambda t: schedule(t + n)`.",
            stacklevel=_CALLER,
        )


def _loss_scale_within(bounds: ScaleBounds, scale: Array) -> Array:
    """The nearest scale that the new optimizer allows, with a warning if that is another."""
    if any(map(is_traced, bounds)):  # They are injected, so the old state's bounds go on too.
        return scale
    bounded = placed_like(jnp.clip(on_device(scale), *bounds).astype(scale.dtype), scale)
    if not is_traced(bounded) and float(bounded) != float(scale):
        warnings.warn(
            f"The loss scale moves from {float(scale):g} to {float(bounded):g}, the nearest that "
            "`tx` allows.",
            stacklevel=_CALLER,
        )
    return bounded
