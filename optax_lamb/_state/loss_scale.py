"""The state of `with_loss_scaling`, which the tools of this folder read and convert."""

from typing import NamedTuple

from jax import Array

from optax_lamb._engine.options import CarriesOptions
from optax_lamb._math.formulas import Scalar
from optax_lamb._tree import Tree


class _LossScaleFields(NamedTuple):
    scale: Array
    finite_steps: Array
    total_skipped: Array
    consecutive_skipped: Array
    inner_state: Tree


class LossScaleState(_LossScaleFields, CarriesOptions):
    """The state of `with_loss_scaling`.

    Attributes:
        scale: float32. What to multiply the next loss by.
        finite_steps: int32. Finite steps since one was skipped. With a `hysteresis` of 1, it also
            starts again when the scale grows.
        total_skipped: int32. Steps skipped in all.
        consecutive_skipped: int32. Steps skipped since the last finite one.
        inner_state: The state of the inner optimizer.

    >>> tx = optax_lamb.with_loss_scaling(optax.sgd(0.1))
    >>> _, state = tx.update(jnp.array([jnp.inf]), tx.init(jnp.ones(1)))
    >>> int(state.total_skipped), float(state.scale)
    (1, 16384.0)
    """


class ScaleBounds(NamedTuple):
    """What `convert_state` must know to fill a `LossScaleState`."""

    lowest: Scalar
    highest: Scalar
