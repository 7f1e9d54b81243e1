"""AdamW."""

from collections.abc import Sequence
from typing import Any

import optax
from jax import Array

from optax_lamb._math.formulas import Scalar, add_decay
from optax_lamb._optim.adam import Adam, AdamRule, warning_of_no_rate
from optax_lamb._optim.driver import drive
from optax_lamb._optim.master import Masters
from optax_lamb._optim.rule import Values
from optax_lamb._store import FirstBuffer
from optax_lamb._tree import checks


class AdamWRule(AdamRule):
    rate: Scalar
    ahead: Sequence[Scalar] | None  # For Nesterov's step: the weights of `mu` and of the gradient.

    def step(self, x: Values, ratio: Scalar) -> Array:
        if self.ahead is not None:
            (mu, nu), (for_mu, for_grad) = x.buffers, self.ahead
            x = x._replace(buffers=(for_mu * mu + for_grad * x.grad, nu))
        return -self.rate * add_decay(self.direction(x), x.weight, self.decay)


def adamw(
    learning_rate: optax.ScalarOrSchedule,
    b1: Any = 0.9,
    b2: Any = 0.999,
    eps: Any = 1e-8,
    eps_root: Any = 0.0,
    mu_dtype: Any = None,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: Any = None,
    *,
    nesterov: bool = False,
    master_weights: str | None = "float32",
    moment_dtype: Any = None,
    update_dtype: Any = None,
    key: Any = 0,
    dither: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """AdamW (Loshchilov and Hutter 2019), a replacement for `optax.adamw` in any precision:

        w = w - learning_rate * (direction + weight_decay * w)

    The direction is that of `scale_by_adam`. For a bfloat16 or float16 leaf, `w` is its float32
    master. The arguments are those of `lamb`, and two more.

    Args:
        mu_dtype: Keeps `mu` alone in this dtype, rounded to nearest as in Optax. `moment_dtype`
            saves more, and has no bias.
        nesterov: True takes the direction from `b1 * mu + (1 - b1) * grad`, each term corrected
            for its own bias.

    Returns:
        A transformation whose state is a `MasterWeightsState` around an `optax.ScaleByAdamState`,
        or around a `PackedAdamState`.

    >>> tx = optax_lamb.adamw(1e-3, master_weights="split8", moment_dtype="packed")
    >>> state = tx.init(jnp.ones(1000, jnp.bfloat16))
    >>> sum(x.nbytes for x in jax.tree.leaves(state)) // 1000
    3
    """
    rate_or_sign = -1.0 if learning_rate is None else learning_rate
    checks.rate_and_decay(rate_or_sign, weight_decay)
    adam = Adam(b1, b2, eps, eps_root)

    def rule(count: Array) -> AdamWRule:
        rate, decay = checks.scheduled(rate_or_sign, weight_decay, count)
        now, later = (adam.corrections(x)[0] for x in (count, optax.safe_increment(count)))
        ahead = (adam.b1 * later / now, 1 - adam.b1) if nesterov else None
        return adam.rule(count, AdamWRule, rate=rate, decay=decay, ahead=ahead)

    moments = adam.moments(rule, mask, moment_dtype, key)
    if mu_dtype is not None:
        if moment_dtype is not None:
            raise ValueError("`moment_dtype` sets the dtype of `mu` too. Leave out `mu_dtype`.")
        dtype = checks.dtype("mu_dtype", mu_dtype, ("float32", "bfloat16", "float16"))
        moments = moments._replace(codec=FirstBuffer(dtype))
    masters = Masters(master_weights, update_dtype, key, "master_weights", dither)
    tx = drive(moments, masters=masters)
    return warning_of_no_rate(tx) if learning_rate is None else tx
