"""The wrapper that gives any optimizer master weights, and can keep its moments in fewer bits."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import DTypeLike

from optax_lamb._analysis import contents
from optax_lamb._analysis.contents import Content
from optax_lamb._analysis.programs import NEEDING_VALUES, TracedUpdate, Update
from optax_lamb._base.arrays import (
    dtype_of,
    dtype_or_none,
    is_16bit,
    is_complex,
    is_traced,
    is_trainable,
    on_device,
    sharded_like,
    wide_dtype,
    widen,
)
from optax_lamb._base.formulas import Scalar
from optax_lamb._base.leaf_options import showing_dtypes
from optax_lamb._base.randomness import Key, NoiseSource, salt
from optax_lamb._base.trees import Params, Tree, is_absent, name_of, refilled, with_paths
from optax_lamb._base.xla_hints import in_row_major, not_before, salted
from optax_lamb._format import MasterWeightsState
from optax_lamb._state import optax_names
from optax_lamb._state.entries import Entry, Role, describe_by_field, optax_name
from optax_lamb._state.options import MasterOptions, Options, listening
from optax_lamb._step.driver import MasterManager, required_params, step_leaves, updates_tree
from optax_lamb._step.rule import Rule, Stages, Values
from optax_lamb._step.schedules import TreeResult
from optax_lamb._step.skipping import Skip
from optax_lamb._storage import registry
from optax_lamb._storage.buffers import BufferCodec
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
    floating point, leaves whose gradient is None, and weights that `inner` freezes stay as they
    are.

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

    Examples:
        >>> tx = optax_lamb.with_master_weights(optax.sgd(2**-12))
        >>> params = grads = jnp.ones(1, jnp.bfloat16)
        >>> updates, state = tx.update(grads, tx.init(params), params)
        >>> params = optax.apply_updates(params, updates)
        >>> float(params[0]), float(optax_lamb.master_params(state, params)[0])
        (1.0, 0.999755859375)
    """
    masters = MasterManager(storage, update_dtype, key, dither, argument="storage")
    narrow_moments = _NarrowMoments(moment_dtype, moments, key)
    inner_update = optax.with_extra_args_support(inner).update

    def on_fast_gradients(grads: Tree, *others: Tree, **extra: object) -> tuple[Tree, Tree]:
        return inner_update(grads.fast, *others, **extra)

    def init(params: Tree) -> MasterWeightsState:
        tree = Params(params)
        residuals = masters.first_residuals(tree)
        weights = tree.unflatten(_first_masters(masters, tree, residuals))
        with showing_dtypes(tree), listening() as heard:
            inner_state = inner.init(weights)
        if tree.floats_16bit:
            _warn_of_overridden_options(masters.options, [options for _, options in heard])
        return masters.init(tree, narrow_moments.store(inner_state, params), residuals)

    def update(
        updates: Tree, state: Tree, params: Tree = None, **extra: object
    ) -> tuple[Tree, Tree]:
        inner_step: Update = inner_update
        if isinstance(params, optax.LookaheadParams) and not isinstance(updates, type(params)):
            # `optax.lookahead` has gradients for its fast parameters, and updates for both sets.
            inner_step, updates = on_fast_gradients, optax.LookaheadParams(updates, updates)
        tree, skip = required_params(params, updates), Skip.offered_to(state)
        grads = tree.gradients(updates)
        residuals, seed = masters.read(tree, state)
        inner_state = narrow_moments.decode(state.inner_state, params)

        grads = {k: jnp.asarray(x, wide_dtype(dtype_of(tree.floats[k]))) for k, x in grads.items()}
        weights = tree.floats | {
            name: decode_master(masters.codec, param, residuals.get(name))
            for name, param in tree.floats_16bit.items()
        }
        with showing_dtypes(tree):
            arguments = tree.unflatten(grads), inner_state, tree.unflatten(weights)
            steps, inner_state = _allowing_missing_gradients(inner_step, *arguments, extra)
            freezable = _freezable_leaves(inner_step, tree, arguments, extra)
        steps, inner_state = narrow_moments.encode(
            steps, inner_state, state.inner_state, params, state.rounding_step
        )

        steps = tree.gradients(steps, "inner optimizer's update")
        results = TreeResult({}, {})
        for freezes in (False, True):
            stages = Stages(
                _GivenSteps(), dataclasses.replace(masters.codec, freezes=freezes), seed
            )
            own = {name: x for name, x in steps.items() if (name in freezable) == freezes}
            results.leaves.update(step_leaves(stages, tree, own, skip, residuals).leaves)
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


def _freezable_leaves(
    update: Update, tree: Params, arguments: tuple[Tree, Tree, Tree], extra: Mapping[str, object]
) -> set[str]:
    """The 16-bit leaves whose steps `update` sets to zero, or multiplies by a mask.

    Checking every leaf's steps for zeros would make a compiled step twice as slow on a CPU.
    """
    names = set(tree.floats_16bit)
    if not names or not any(map(is_traced, jax.tree.leaves(arguments))):
        return names

    def with_all_gradients(*arguments: Tree, **extra: object) -> tuple[Tree, Tree]:
        grads, state, params = arguments
        return _allowing_missing_gradients(update, grads, state, params, extra)

    try:
        traced = TracedUpdate(with_all_gradients, *arguments, extra)
    except NEEDING_VALUES:
        return names
    steps = contents.of_updates(traced, of_grads=Content.UNRELATED)
    return {name for name in names if Content.ZERO in steps.get(tree.paths[name], Content.ZERO)}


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


def _allowing_missing_gradients(
    update: Update, updates: Tree, state: Tree, params: Tree, extra: Mapping[str, object]
) -> tuple[Tree, Tree]:
    """Lets any optimizer take None for a gradient, as this package's do.

    It gets zeros for such a leaf. Its update and its new state for that leaf are discarded.
    """
    treedef: Any = jax.tree.structure(updates, is_leaf=is_absent)
    grads, weights = map(treedef.flatten_up_to, (updates, params))
    is_missing = [g is None and w is not None for g, w in zip(grads, weights, strict=True)]
    if not any(is_missing):
        return update(updates, state, params, **extra)

    def mirrors_params(tree: Tree) -> bool:
        return treedef == jax.tree.structure(tree, is_leaf=is_absent)

    def substituted(tree: Tree, substitute: Tree) -> Tree:
        """`tree`, with the leaves of `substitute` wherever a gradient is missing."""
        if not mirrors_params(tree):  # Such as a count.
            return tree
        rows = zip(is_missing, *map(treedef.flatten_up_to, (substitute, tree)), strict=True)
        return treedef.unflatten([other if missing else own for missing, other, own in rows])

    with_zeros = substituted(updates, optax.tree.zeros_like(params))
    steps, new_state = update(with_zeros, state, params, **extra)
    new_state = jax.tree.map(substituted, new_state, state, is_leaf=mirrors_params)
    return substituted(steps, updates), new_state


class _NarrowMoments:
    """The wrapper's `moment_dtype`: a buffer codec for some fields of the inner optimizer's state.

    Without a codec, each method returns the state that it is given.
    """

    def __init__(self, moment_dtype: DTypeLike | None, fields: Sequence[str], key: Key) -> None:
        self._codec, self._fields, self._key = _codec_for(moment_dtype), _checked(fields), key

    def store(self, state: Tree, params: Tree) -> Tree:
        """Narrows the state that the inner optimizer's `init` has returned."""
        if not (codec := self._codec):
            return state

        def stored(entry: Entry) -> Array:
            _refuse_if_unfit(entry)
            return codec.store((entry.value,))[0] if _is_float32(entry) else entry.value

        entries = describe_by_field(state, params)
        if jax.tree.leaves(params) and not any(map(self._is_moment, entries)):
            self._warn_of_no_match(entries)
        return self._map(stored, state, params)

    def decode(self, state: Tree, params: Tree) -> Tree:
        """The state as the inner optimizer knows it."""
        if not (codec := self._codec):
            return state

        def decoded(entry: Entry) -> Array:
            if dtype_or_none(entry.value) == codec.stored_dtype:
                return codec.decode((entry.value,))[0].astype(jnp.float32)
            if _is_float32(entry) or is_16bit(entry.value):
                raise ValueError(
                    f"The state's {entry} is {entry.value.dtype}, but this optimizer keeps "
                    f"{codec.stored_dtype}. Use the options that the state was made with; "
                    "`convert_state` carries a run over to others."
                )
            return entry.value

        return self._map(decoded, state, params)

    def encode(
        self, steps: Tree, state: Tree, old_state: Tree, params: Tree, count: Array
    ) -> tuple[Tree, Tree]:
        """The inner optimizer's results, with the state narrow wherever `old_state` was."""
        if not (codec := self._codec):
            return steps, state
        noise_source = NoiseSource.for_step(self._key, count, codec.steps_per_seed)
        old_entries = describe_by_field(old_state, params)
        old_arrays = {x.place: x.value for x in old_entries}
        # Muon computes the steps of tall matrices transposed.
        transposed = {x.path for x in old_entries if optax_name(x.kind) == optax_names.MUON}
        step_by_path = {
            path: in_row_major(x) if path in transposed else x
            for path, x in with_paths(steps)
            if not is_absent(x)
        }

        def encoded(entry: Entry) -> Array:
            value, step = entry.value, step_by_path.get(entry.path)
            old = old_arrays.get(entry.place)
            if old is None or dtype_or_none(old) != codec.stored_dtype:
                return value
            # A step in several kernels, such as Muon's, reads the old moment more than once. If the
            # first of them wrote the new one, XLA would have to copy the old one for the others.
            if isinstance(step, Array) and jax.typeof(step) == jax.typeof(value):
                value = not_before(value, step)
            own_salt = salt(name_of(entry.path), name_of((*entry.substate, entry.field)))
            own_source = noise_source._replace(seed=salted(noise_source.seed, own_salt))
            return sharded_like(_encode(codec, value, own_source), old)

        return refilled(steps, [*step_by_path.values()]), self._map(encoded, state, params)

    def _is_moment(self, entry: Entry) -> bool:
        """A count, a setting or a copy of the weights is no moment, whatever its field is."""
        return entry.field in self._fields and _could_be_a_moment(entry)

    def _map(self, function: Callable[[Entry], Array], state: Tree, params: Tree) -> Tree:
        arrays = [
            function(x) if self._is_moment(x) else x.value for x in describe_by_field(state, params)
        ]
        return refilled(state, arrays)

    def _warn_of_no_match(self, entries: list[Entry]) -> None:
        others = sorted({x.field for x in entries if _could_be_a_moment(x) and np.ndim(x.value)})
        remedy = f"Name its moments in `moments`; it has {others}." if others else "Leave it out."
        warnings.warn(
            f"`moment_dtype` does nothing, because the inner optimizer keeps no moment in "
            f"{self._fields}. {remedy}",
            stacklevel=4,
        )


def _codec_for(moment_dtype: DTypeLike | None) -> BufferCodec | None:
    """None if the moments stay in float32."""
    reason = " In float16 a second moment underflows."
    codec = registry.buffer_codec_for("moment_dtype", moment_dtype, "moments", reason)
    if codec is None or codec.stored_dtype == jnp.float32:
        return None
    if not jnp.issubdtype(codec.stored_dtype, jnp.floating):
        raise ValueError(
            f"`with_master_weights` cannot give another optimizer {codec.option} moments. Use "
            "`moment_dtype=jnp.bfloat16`. For the leaves that Adam steps, put "
            f"`optax_lamb.scale_by_adam(moment_dtype={codec.option!r})` in an `optax.partition`."
        )
    return codec


def _checked(fields: Sequence[str]) -> tuple[str, ...]:
    fields = (fields,) if isinstance(fields, str) else fields
    if not isinstance(fields, tuple | list) or not all(isinstance(x, str) for x in fields):
        raise TypeError(f"`moments` must be names of fields, such as ('mu',); got {fields!r}.")
    return tuple(fields)


def _could_be_a_moment(entry: Entry) -> bool:
    """A lone scalar is no moment. It may be a setting, and narrowing it would save nothing."""
    is_real = is_trainable(entry.value) and not is_complex(entry.value)
    is_lone_scalar = not entry.path and not np.ndim(entry.value)
    # SM3's `mu` holds only a sum for each row and column, which is too little to save memory on.
    # Each step takes minima and maxima among them, and those would turn rounding noise into a bias.
    is_sm3_sum = entry.optax_field == optax_names.SM3_SUMS
    is_learned = entry.role is Role.LEARNED and not is_sm3_sum
    return is_real and bool(entry.field) and is_learned and not is_lone_scalar


def _is_float32(entry: Entry) -> bool:
    """A float64 moment is wide by the user's choice, and stays so."""
    return dtype_or_none(entry.value) == jnp.float32


def _refuse_if_unfit(entry: Entry) -> None:
    if is_16bit(entry.value):
        raise ValueError(
            f"The inner optimizer narrows {entry} itself, and so does `moment_dtype`. Leave out "
            "its option, such as `mu_dtype`."
        )
    if optax_name(entry.kind) in optax_names.CENTRED_RMS:
        raise ValueError(
            f"`moment_dtype` cannot narrow {entry}: centred RMSProp takes the root of "
            "`nu - mu**2`, which rounding can make negative. Take it out of `moments`."
        )


@functools.partial(jax.jit, static_argnums=0, inline=True)  # Traced once for each type of leaf.
def _encode(codec: BufferCodec, value: Array, noise_source: NoiseSource) -> Array:
    return codec.encode((value,), [noise_source])[0]
