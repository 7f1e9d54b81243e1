"""Checks of arguments: values when they are concrete, shapes and dtypes always.

Each takes the name that the user knows the argument by, for the error.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_lamb._base.arrays import DTYPES_16BIT, is_traced
from optax_lamb._base.formulas import Bounds, Scalar, TrustLimits
from optax_lamb._base.randomness import Key

_Test = Callable[[float], bool | np.bool]
_State = TypeVar("_State")
_Limit = TypeVar("_Limit", bound=Scalar | None)


def as_scalar(value: Any) -> Scalar:
    """Optax and the upstream operators also take a scalar as an array of shape (1,)."""
    return value[0] if getattr(value, "shape", None) == (1,) else value


def number(name: str, value: object, wanted: str, accepts: _Test) -> None:
    """Requires one real number for which `accepts` is true. `wanted` says that in words."""
    if (
        not isinstance(value, int | float | np.generic | np.ndarray | jax.Array)
        or jnp.ndim(value) != 0
        or jnp.iscomplexobj(value)
    ):
        raise TypeError(f"`{name}` must be one real number, {wanted}; got {value!r}.")
    if not is_traced(value) and not accepts(float(value)):
        raise ValueError(f"`{name}` must be {wanted}; got {value}.")


def hyperparameter(
    name: str, value: object, wanted: str, accepts: _Test, refuse_16bit: bool = False
) -> None:
    """As `number`, and warns or refuses if it has been rounded to 16 bits on its way here."""
    if (dtype := getattr(value, "dtype", None)) in DTYPES_16BIT:
        complaint = (
            f"`{name}` arrived as {dtype}, which is too coarse for it. Pass a Python number "
            "or a float32; give optax.inject_hyperparams `hyperparam_dtype=jnp.float32`."
        )
        if refuse_16bit:
            raise ValueError(complaint)
        warnings.warn(complaint, stacklevel=2)
    number(name, value, wanted, accepts)


def non_negative(name: str, value: object) -> None:
    hyperparameter(name, value, "finite and at least 0", lambda x: 0 <= x < np.inf)


def limit(name: str, value: _Limit) -> _Limit:
    """Returns the limit to use."""
    # Upstream systems disagree on whether a limit of 0 means "off", so it is refused.
    if value is not None:
        hyperparameter(name, value, "above 0, or None for no limit", lambda x: x > 0)
    return _not_negative(value)


def _not_negative(value: Any) -> Any:
    """A traced value cannot be refused. A negative one would reverse a step, so it counts as 0."""
    return jnp.where(value < 0, 0, value) if is_traced(value) else value


def positive_integer(name: str, value: object, hint: str = "") -> None:
    wanted = f"an integer from 1 up{hint}"
    hyperparameter(name, value, wanted, lambda x: 1 <= x < 2**31 and x.is_integer())


def rescale_and_limit(rescale: Scalar, max_abs: Scalar | None) -> tuple[Scalar, Scalar | None]:
    hyperparameter("rescale", rescale, "finite and above 0", lambda x: 0 < x < np.inf)
    return _not_negative(rescale), limit("max_abs", max_abs)


def beta(name: str, value: object) -> None:
    """The decay of a moving average. It must still be below 1 once it is a float32."""
    hyperparameter(
        name, value, "in [0, 1)", lambda x: 0 <= x < 1 and np.float32(x) < 1, refuse_16bit=True
    )


def boolean(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool):
        raise TypeError(f"`{name}` must be True or False; got {value!r}.")
    return bool(value)


def learning_rate(value: object) -> Scalar:
    hyperparameter("learning_rate", as_scalar(value), "finite", lambda x: abs(x) < np.inf)
    return as_scalar(value)


def rate_and_decay(given_rate: object, weight_decay: object) -> None:
    """Either may be a schedule, whose values `rate_and_decay_at` checks."""
    if not callable(given_rate):
        learning_rate(given_rate)
    if not callable(weight_decay):
        non_negative("weight_decay", as_scalar(weight_decay))


def rate_and_decay_at(
    count: jax.Array, learning_rate: optax.ScalarOrSchedule, weight_decay: optax.ScalarOrSchedule
) -> tuple[Scalar, Scalar | None]:
    """Their values after `count` steps. A decay that is known to be zero comes back as None."""
    now, decay = (as_scalar(x(count) if callable(x) else x) for x in (learning_rate, weight_decay))
    rate_and_decay(now, decay)
    return now, None if isinstance(decay, int | float) and decay == 0 else decay


def trust_limits(weight_norm_bounds: Bounds, ratio_bounds: Bounds) -> TrustLimits:
    checked = []
    for name, pair in (("weight_norm_bounds", weight_norm_bounds), ("ratio_bounds", ratio_bounds)):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"`{name}` must be (lower, upper), None for no bound; got {pair!r}.")
        lower, upper = pair
        if lower is not None:
            non_negative(f"{name}[0]", lower)
        checked.append((lower, limit(f"{name}[1]", upper)))
        if lower is None or upper is None or is_traced(lower) or is_traced(upper):
            continue
        if lower > upper:
            raise ValueError(f"`{name}` are crossed: {pair}. Give them as (lower, upper).")
    return TrustLimits(checked[0], checked[1])


def choice(name: str, value: object, choices: Sequence[str], reason: str = "") -> str | None:
    """Requires None or one of `choices`, and returns it. A dtype stands for its name."""
    if value is None:
        return None
    if isinstance(value, str | type | np.dtype):
        if (found := value if isinstance(value, str) else np.dtype(value).name) in choices:
            return found
    elif isinstance(value, jax.Array):
        reason = f" Under optax.inject_hyperparams, add {name!r} to `static_args`."
    raise ValueError(f"`{name}` must be None or one of {tuple(choices)}; got {value!r}.{reason}")


def dtype(
    name: str,
    value: object,
    choices: Sequence[str] = ("float32", "bfloat16", "float16"),
    reason: str = "",
) -> np.dtype | None:
    """As `choice`, where all the choices are dtypes."""
    found = choice(name, value, choices, reason)
    return None if found is None else jnp.dtype(found)


def key(value: Key) -> Key:
    found, shape = getattr(value, "dtype", np.dtype(object)), getattr(value, "shape", None)
    is_key = jnp.issubdtype(found, jax.dtypes.prng_key) and shape == ()
    is_raw = jnp.issubdtype(found, jnp.integer) and shape in ((), (2,))
    if isinstance(value, int) or is_key or is_raw:
        return value
    raise TypeError(f"`key` must be an integer or one PRNG key; got {value!r}.")


def state(value: object, kind: type[_State]) -> _State:
    """Requires that a transform is given the kind of state that its own `init` makes."""
    if type(value) is not kind:
        raise TypeError(
            f"`state` holds a {type(value).__name__} where a {kind.__name__} belongs. Pass the "
            "state from this optimizer's `init`; restore checkpoints with that state as the "
            "target, or pass another optimizer's through `convert_state`."
        )
    return value
