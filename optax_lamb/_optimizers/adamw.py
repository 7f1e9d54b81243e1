"""AdamW."""

import optax
from jax import Array
from jax.typing import DTypeLike

from optax_lamb._adam import AdamOptions, AdamRule, without_a_rate
from optax_lamb._base import checks
from optax_lamb._base.formulas import Scalar, add_decay
from optax_lamb._base.leaf_options import PerLeaf
from optax_lamb._base.randomness import Key
from optax_lamb._engine.parts import MasterPart
from optax_lamb._step.driver import drive
from optax_lamb._step.rule import Values


class AdamWRule(AdamRule):
    """The formula in the docstring of `adamw`."""

    learning_rate: Scalar

    def step(self, x: Values, ratio: Scalar) -> Array:
        direction = super().step(x, ratio)
        return -self.learning_rate * add_decay(direction, self.weight_decay, x.weight)


def adamw(
    learning_rate: optax.ScalarOrSchedule | None,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: PerLeaf = None,
    *,
    nesterov: bool = False,
    master_weights: str | None = "float32",
    moment_dtype: DTypeLike | None = None,
    update_dtype: DTypeLike | None = None,
    key: Key = 0,
    dither: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """AdamW (Loshchilov and Hutter 2019), a replacement for `optax.adamw` in any precision:

        mu, nu = adam.new_moments(mu, nu, grad)
        w = w - learning_rate * (adam.direction(mu, nu) + weight_decay * w)

    Adam's moments and direction are those of `scale_by_adam`. For a bfloat16 or float16 leaf, `w`
    is its float32 master. The arguments are those of `lamb`, and two more.

    Args:
        mu_dtype: Keeps `mu` alone in this dtype, rounded to nearest as in Optax. `moment_dtype`
            saves more, has no bias, and overrules this.
        nesterov: True takes the direction from `b1 * mu + (1 - b1) * grad`, each term corrected
            for its own bias.

    Returns:
        A transformation whose state is a `MasterWeightsState` around an `optax.ScaleByAdamState`,
        or with packed moments around a `Packed2AdamState`.

    >>> tx = optax_lamb.adamw(1e-3, master_weights="split8", moment_dtype="packed2")
    >>> state = tx.init(jnp.ones(1000, jnp.bfloat16))
    >>> sum(x.nbytes for x in jax.tree.leaves(state)) // 1000
    3
    """
    rate_or_sign = -1.0 if learning_rate is None else learning_rate  # -1 cancels the rule's minus.
    checks.rate_and_decay(rate_or_sign, weight_decay)
    checks.boolean("nesterov", nesterov)
    options = AdamOptions(b1, b2, eps, eps_root)

    def rule_at(count: Array) -> AdamWRule:
        rate, decay = checks.rate_and_decay_at(count, rate_or_sign, weight_decay)
        nesterov_b1 = options.nesterov_b1_at(count) if nesterov else None
        return AdamWRule(options.at(count), nesterov_b1, rate, weight_decay=decay)

    moments = options.moments(moment_dtype, key, mu_dtype)
    masters = MasterPart(master_weights, update_dtype, key, dither)
    tx = drive(rule_at, moments, masters, decay_mask=mask)
    return without_a_rate(tx, masters.options) if learning_rate is None else tx
