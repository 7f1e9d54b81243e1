"""Keeps the moments of any optimizer in fewer bits between steps."""

import functools
import warnings
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from optax_lamb._base.arrays import dtype_or_none, is_16bit, is_complex, is_trainable, sharded_like
from optax_lamb._base.randomness import Key, NoiseSource, salt
from optax_lamb._base.trees import Tree, is_absent, name_of, refilled, with_paths
from optax_lamb._base.xla_hints import in_row_major, not_before, salted
from optax_lamb._state.entries import Entry, Role, describe_by_field, optax_name
from optax_lamb._storage import registry
from optax_lamb._storage.buffers import BufferCodec


class NarrowMoments:
    """Applies a buffer codec to the float32 arrays in some fields of a foreign state.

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
        transposed = {x.path for x in old_entries if optax_name(x.kind) == "MuonState"}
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
    is_sm3_sum = (optax_name(entry.kind), entry.field) == ("ScaleBySM3State", "mu")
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
    if optax_name(entry.kind) in ("ScaleByRStdDevState", "ScaleByRStdDevWithCountState"):
        raise ValueError(
            f"`moment_dtype` cannot narrow {entry}: centred RMSProp takes the root of "
            "`nu - mu**2`, which rounding can make negative. Take it out of `moments`."
        )


@functools.partial(jax.jit, static_argnums=0, inline=True)  # Traced once for each type of leaf.
def _encode(codec: BufferCodec, value: Array, noise_source: NoiseSource) -> Array:
    return codec.encode((value,), [noise_source])[0]
