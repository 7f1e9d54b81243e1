"""Checks of hyperparameters: values when they are concrete, shapes and dtypes always."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_lamb._math import formulas
from optax_lamb._math.rounding import HALF_DTYPES

_Test = Callable[[float], bool | np.bool]


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def unwrapped(value: Any) -> Any:
    """Optax and the upstream operators also take a scalar as an array of shape (1,)."""
    return value[0] if getattr(value, "shape", None) == (1,) else value


def number(name: str, value: Any, wanted: str, accepts: _Test) -> None:
    is_number = isinstance(value, int | float | np.generic | np.ndarray | jax.Array)
    if not is_number or jnp.ndim(value) != 0 or jnp.iscomplexobj(value):
        raise TypeError(f"`{name}` must be one real number, {wanted}; got {value!r}.")
    if not is_traced(value) and not accepts(float(value)):
        raise ValueError(f"`{name}` must be {wanted}; got {value}.")


def scalar(name: str, value: Any, wanted: str, accepts: _Test, refuse_half: bool = False) -> None:
    """A hyperparameter: a number that should not have been rounded to 16 bits."""
    if getattr(value, "dtype", None) in HALF_DTYPES:
        complaint = (
            f"`{name}` arrived as {value.dtype}, which is too coarse for it. Pass a Python number "
            "or a float32; give optax.inject_hyperparams `hyperparam_dtype=jnp.float32`."
        )
        if refuse_half:
            raise ValueError(complaint)
        warnings.warn(complaint, stacklevel=2)
    number(name, value, wanted, accepts)


def non_negative(name: str, value: Any) -> None:
    scalar(name, value, "finite and at least 0", lambda x: 0 <= x < np.inf)


def limit(name: str, value: Any) -> None:
    # Upstream systems disagree on whether a limit of 0 means "off", so it is refused.
    if value is not None:
        scalar(name, value, "above 0, or None for no limit", lambda x: x > 0)


def positive_integer(name: str, value: Any, hint: str) -> None:
    scalar(name, value, f"an integer from 1 up{hint}", lambda x: 1 <= x < 2**31 and x.is_integer())


def rescale_and_limit(rescale: Any, max_abs: Any) -> None:
    scalar("rescale", rescale, "finite and above 0", lambda x: 0 < x < np.inf)
    limit("max_abs", max_abs)


def beta(name: str, value: Any) -> None:
    scalar(name, value, "in [0, 1)", lambda x: 0 <= x < 1 and np.float32(x) < 1, refuse_half=True)


def switch(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool):
        raise TypeError(f"`{name}` must be True or False; got {value!r}.")
    return bool(value)


def fp16_only(what: str, found: Any) -> None:
    if found != jnp.float16:
        raise TypeError(
            f"`fp32_update=False` works in float16, but {what} is {found}. Cast it to float16 or "
            "use `fp32_update=True` for it."
        )


def rate(value: Any) -> Any:
    scalar("learning_rate", unwrapped(value), "finite", lambda x: abs(x) < np.inf)
    return unwrapped(value)


def rate_and_decay(learning_rate: Any, weight_decay: Any) -> None:
    """Either may be a schedule, whose values are checked when it is called."""
    if not callable(learning_rate):
        rate(learning_rate)
    if not callable(weight_decay):
        non_negative("weight_decay", unwrapped(weight_decay))


def scheduled(learning_rate: Any, weight_decay: Any, count: jax.Array) -> tuple[Any, Any]:
    """The rate and the decay after `count` steps. The decay is None if it is a plain zero."""
    now, decay = (unwrapped(x(count) if callable(x) else x) for x in (learning_rate, weight_decay))
    rate_and_decay(now, decay)
    return now, None if isinstance(decay, int | float) and decay == 0 else decay


def trust_limits(weight_norm_bounds: Any, ratio_bounds: Any) -> formulas.TrustLimits:
    for name, pair in (("weight_norm_bounds", weight_norm_bounds), ("ratio_bounds", ratio_bounds)):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"`{name}` must be (lower, upper), None for no bound; got {pair!r}.")
        if pair[0] is not None:
            non_negative(f"{name}[0]", pair[0])
        limit(f"{name}[1]", pair[1])
        if not any(bound is None or is_traced(bound) for bound in pair) and pair[0] > pair[1]:
            raise ValueError(f"`{name}` are crossed: {pair}. Give them as (lower, upper).")
    return formulas.TrustLimits(weight_norm_bounds, ratio_bounds)


def dtype(name: str, value: Any, choices: tuple[str, ...], reason: str = "") -> np.dtype | None:
    """`value` as a dtype, if it is None or one of `choices`."""
    if value is None:
        return None
    if isinstance(value, str | type | np.dtype):
        if (found := value if isinstance(value, str) else np.dtype(value).name) in choices:
            return jnp.dtype(found)
    elif isinstance(value, jax.Array):
        reason = f" Under optax.inject_hyperparams, add {name!r} to `static_args`."
    raise ValueError(f"`{name}` must be None or one of {choices}; got {value!r}.{reason}")


def key(value: Any) -> Any:
    found, shape = getattr(value, "dtype", np.dtype(object)), getattr(value, "shape", None)
    is_key = jnp.issubdtype(found, jax.dtypes.prng_key) and shape == ()
    is_raw = jnp.issubdtype(found, jnp.integer) and shape in ((), (2,))
    if isinstance(value, int) or is_key or is_raw:
        return value
    raise TypeError(f"`key` must be an integer or one PRNG key; got {value!r}.")


def state(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise TypeError(
            f"`state` holds a {type(value).__name__} where a {kind.__name__} belongs. Pass the "
            "state from this optimizer's `init`; restore checkpoints with that state as the "
            "target, or pass another optimizer's through `convert_state`."
        )
    return value
