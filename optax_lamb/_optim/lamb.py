"""LAMB."""

from typing import Any

import optax
from jax import Array

from optax_lamb._math.formulas import Bounds, Scalar, add_decay, decay_by_rate, scaled_step
from optax_lamb._optim.adam import Adam, AdamRule, warning_of_no_rate
from optax_lamb._optim.driver import drive
from optax_lamb._optim.master import Masters
from optax_lamb._optim.rule import Values
from optax_lamb._optim.trust import Trust
from optax_lamb._tree import checks, static


class LambRule(AdamRule):
    rate: Scalar
    decoupled: bool = static(False)

    def terms(self, x: Values) -> tuple[Array, Array]:
        if self.decoupled:
            return decay_by_rate(x.weight, x.weight, self.rate, self.decay), self.direction(x)
        return x.weight, add_decay(self.direction(x), x.weight, self.decay)

    def step(self, x: Values, ratio: Scalar) -> Array:
        step = scaled_step(self.terms(x)[1], ratio, self.rate)
        return decay_by_rate(step, x.weight, self.rate, self.decay) if self.decoupled else step


def lamb(
    learning_rate: optax.ScalarOrSchedule | None,
    b1: Any = 0.9,
    b2: Any = 0.999,
    eps: Any = 1e-6,
    eps_root: Any = 0.0,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Any = None,
    *,
    bias_correction: bool = True,
    grad_averaging: bool = True,
    decoupled_decay: bool = False,
    always_adapt: bool = True,
    trust_mask: Any = None,
    weight_norm_bounds: Bounds = (None, None),
    ratio_bounds: Bounds = (None, None),
    layer_axes: Any = None,
    axis_name: Any = None,
    master_weights: str | None = "float32",
    moment_dtype: Any = None,
    update_dtype: Any = None,
    key: Any = 0,
    dither: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """LAMB (You et al. 2019, arXiv 1904.00962), a replacement for `optax.lamb` in any precision.

    For each leaf, at step `t` counted from 1, in at least float32:

        mu = b1 * mu + (1 - b1) * grad
        nu = b2 * nu + (1 - b2) * abs(grad)**2
        u = (mu / (1 - b1**t)) / (sqrt(nu / (1 - b2**t) + eps_root) + eps) + weight_decay * w
        ratio = norm(w) / norm(u), or 1 if either norm is 0
        w = w - learning_rate * ratio * u

    For a bfloat16 or float16 leaf, `w` is its float32 master. By default the state takes 12 bytes
    per half-precision parameter and 8 per float32 one. Masks, `layer_axes` and `axis_name` are
    trees like the parameters, prefixes of them, or functions that return either.

    Args:
        learning_rate: A number or a schedule. None, as in Optax, returns `ratio * u` for a later
            transform to scale; put that chain inside `with_master_weights`.
        b1: The decay of `mu`, in [0, 1).
        b2: The decay of `nu`, in [0, 1).
        eps: Added outside the square root.
        eps_root: Added inside it. Set it above 0 to differentiate through the update.
        weight_decay: A number or a schedule.
        mask: False where a leaf is not decayed.
        bias_correction: False leaves out both divisions by `1 - b**t`.
        grad_averaging: False makes the first line `mu = b1 * mu + grad`.
        decoupled_decay: True leaves the decay out of `u` and first shrinks `w` by
            `learning_rate * weight_decay * w`.
        always_adapt: False uses the ratio only where and while the decay is not zero.
        trust_mask: False where a leaf's ratio is 1.
        weight_norm_bounds: `(lower, upper)` for `norm(w)`, applied before the test for 0.
        ratio_bounds: `(lower, upper)` for the ratio, applied if neither norm is 0.
        layer_axes: The axes of a leaf (an int, a tuple or None) that index separate layers, as in
            scanned stacks and expert weights. Each layer gets its own ratio.
        axis_name: The axes of `shard_map` or `pmap` (a name, a tuple or None) over which leaves
            are split. `shard_map` knows which leaves are replicated, and they count once. `pmap`
            and `check_vma=False` do not: there, give a tree with None for replicated leaves.
        master_weights: The `storage` of `with_master_weights`.
        moment_dtype: None or float32 keeps the moments in 8 bytes, bfloat16 in 4, and `"packed"`
            in 2. The last two are rounded stochastically.
        update_dtype: As in `with_master_weights`.
        key: An integer or a PRNG key that seeds stochastic rounding and `dither`.
        dither: As in `with_master_weights`. Set it to fine-tune pretrained 16-bit weights.

    Returns:
        A transformation whose state is a `MasterWeightsState` around the pair
        `(optax.ScaleByAdamState, TrustRatioState)`. Packed, the first is a `PackedAdamState`.

    >>> tx = optax_lamb.lamb(0.25, weight_decay=0.01)
    >>> params = grads = {"kernel": jnp.full(2, 4, jnp.bfloat16)}
    >>> updates, state = tx.update(grads, tx.init(params), params)
    >>> optax.apply_updates(params, updates)
    {'kernel': Array([3, 3], dtype=bfloat16)}
    """
    if learning_rate is None and decoupled_decay:
        raise ValueError("`decoupled_decay` shrinks by the rate, so it needs a `learning_rate`.")
    rate_or_sign = -1.0 if learning_rate is None else learning_rate
    checks.rate_and_decay(rate_or_sign, weight_decay)
    adam = Adam(b1, b2, eps, eps_root, bias_correction, grad_averaging)

    def rule(count: Array) -> LambRule:
        rate, decay = checks.scheduled(rate_or_sign, weight_decay, count)
        return adam.rule(count, LambRule, rate=rate, decay=decay, decoupled=bool(decoupled_decay))

    limits = checks.trust_limits(weight_norm_bounds, ratio_bounds)
    trust = Trust(limits, layer_axes, axis_name, trust_mask, "trust_mask", always_adapt)
    masters = Masters(master_weights, update_dtype, key, "master_weights", dither)
    tx = drive(adam.moments(rule, mask, moment_dtype, key), trust, masters=masters)
    return warning_of_no_rate(tx) if learning_rate is None else tx
