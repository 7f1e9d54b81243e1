"""LAMB."""

from collections.abc import Sequence

import optax
from jax import Array
from jax.typing import DTypeLike

from optax_lamb._adam import Adam, AdamOptions
from optax_lamb._base import checks, formulas
from optax_lamb._base.formulas import Bounds, Scalar, TrustLimits, add_decay, trust_ratio
from optax_lamb._base.leaf_options import PerLeaf
from optax_lamb._base.randomness import Key
from optax_lamb._step.driver import MasterManager, RatioManager, drive
from optax_lamb._step.rule import Rule, Values


class LambRule(Rule):
    """The formula in the docstring of `lamb`, line by line."""

    adam: Adam
    learning_rate: Scalar
    limits: TrustLimits

    def new_buffers(self, x: Values) -> tuple[Array, Array]:
        mu, nu = x.buffers
        return self.adam.new_moments(mu, nu, x.grad)

    def u(self, x: Values) -> Array:
        mu, nu = x.buffers
        return add_decay(self.adam.direction(mu, nu), self.weight_decay, x.weight)

    def norm_operands(self, x: Values) -> tuple[Array, Array]:
        return x.weight, self.u(x)

    def measure(self, sums_of_squares: Sequence[Array]) -> Array:
        weight_norm, direction_norm = map(formulas.root, sums_of_squares)
        return trust_ratio(weight_norm, direction_norm, self.limits)

    def step(self, x: Values, ratio: Scalar) -> Array:
        return -self.learning_rate * ratio * self.u(x)


class DecoupledLambRule(LambRule):
    """For `decoupled_decay=True`: the decay is not in `u`, but shrinks the weight first."""

    def u(self, x: Values) -> Array:
        return self.adam.direction(*x.buffers)

    def norm_operands(self, x: Values) -> tuple[Array, Array]:
        return self._decayed(x.weight, x), self.u(x)

    def step(self, x: Values, ratio: Scalar) -> Array:
        return self._decayed(super().step(x, ratio), x)

    def _decayed(self, value: Array, x: Values) -> Array:
        return formulas.decoupled_decay(value, self.learning_rate, self.weight_decay, x.weight)


def lamb(
    learning_rate: optax.ScalarOrSchedule | None,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-6,
    eps_root: Scalar = 0.0,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: PerLeaf = None,
    *,
    bias_correction: bool = True,
    grad_averaging: bool = True,
    decoupled_decay: bool = False,
    always_adapt: bool = True,
    trust_mask: PerLeaf = None,
    weight_norm_bounds: Bounds = (None, None),
    ratio_bounds: Bounds = (None, None),
    layer_axes: PerLeaf = None,
    axis_name: PerLeaf = None,
    master_weights: str | None = "float32",
    moment_dtype: DTypeLike | None = None,
    update_dtype: DTypeLike | None = None,
    key: Key = 0,
    dither: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """LAMB (You et al. 2019, arXiv 1904.00962), a replacement for `optax.lamb` in any precision.

    For each leaf, at step `t` counted from 1, in at least float32:

        mu = b1 * mu + (1 - b1) * grad
        nu = b2 * nu + (1 - b2) * abs(grad)**2
        direction = (mu / (1 - b1**t)) / (sqrt(nu / (1 - b2**t) + eps_root) + eps)
        u = direction + weight_decay * w
        ratio = norm(w) / norm(u), or 1 if either norm is 0
        w = w - learning_rate * ratio * u

    The first three lines are Adam's. For a bfloat16 or float16 leaf, `w` is its float32 master. By
    default the state takes 12 bytes per 16-bit parameter and 8 per float32 one. Masks,
    `layer_axes` and `axis_name` are trees like the parameters, prefixes of them, or functions that
    return either.

    Args:
        learning_rate: A number or a schedule. None, as in Optax, returns `ratio * u` for a later
            transform to scale; on 16-bit leaves, that chain must be inside
            `with_master_weights`.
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
            scanned layers and expert weights. Each layer gets its own ratio.
        axis_name: The axes of `shard_map` or `pmap` (a name or a tuple) over which leaves are
            split. `shard_map` knows which leaves are split: they need this option, or `()` to keep
            the shards apart, and the others count once. `pmap` and `check_vma=False` do not know:
            there, give a tree with None for replicated leaves.
        master_weights: What the state keeps of each master, beside its 16-bit parameter.
            `"float32"` takes 4 bytes and is exact. `"split"` takes 2, and `"split8"` 1.
            `"stochastic"` keeps nothing, and rounds each new weight at random, without bias. None
            keeps nothing, and rounds to nearest, which loses small steps.
        moment_dtype: None or float32 keeps the moments in 8 bytes, bfloat16 in 4, and `"packed2"`
            in 2. The last two are rounded stochastically. `"packed"` only opens saved states.
        update_dtype: That of the updates of 16-bit leaves: None for their own dtype, or float32.
        key: An integer or a PRNG key that seeds stochastic rounding.
        dither: True makes 16-bit parameters follow even a small move of their masters, on average.
            False rounds them to nearest. `with_master_weights` says more.

    Returns:
        A transformation whose state is a `MasterWeightsState` around the pair
        `(optax.ScaleByAdamState, TrustRatioState)`. Packed, the first is a `Packed2AdamState`.

    Examples:
        >>> tx = optax_lamb.lamb(0.25, weight_decay=0.01)
        >>> params = grads = {"kernel": jnp.full(2, 4, jnp.bfloat16)}
        >>> updates, state = tx.update(grads, tx.init(params), params)
        >>> optax.apply_updates(params, updates)
        {'kernel': Array([3, 3], dtype=bfloat16)}
    """
    checks.boolean("decoupled_decay", decoupled_decay)
    checks.boolean("always_adapt", always_adapt)
    if learning_rate is None and decoupled_decay:
        raise ValueError(
            "`decoupled_decay` shrinks by the learning rate, so it needs a `learning_rate`."
        )
    learning_rate_or_sign = (
        -1.0 if learning_rate is None else learning_rate
    )  # -1 cancels the rule's minus.
    checks.rate_and_decay(learning_rate_or_sign, weight_decay)
    adam = AdamOptions(b1, b2, eps, eps_root, bias_correction, grad_averaging)
    bounds = checks.trust_limits(weight_norm_bounds, ratio_bounds)
    rule_class = DecoupledLambRule if decoupled_decay else LambRule

    def rule_at(count: Array) -> LambRule:
        rate, decay = checks.rate_and_decay_at(count, learning_rate_or_sign, weight_decay)
        limits = bounds if always_adapt else bounds.only_while_decaying(decay)
        return rule_class(adam.at(count), rate, limits, weight_decay=decay)

    masters = MasterManager(
        master_weights, update_dtype, key, dither, has_learning_rate=learning_rate is not None
    )
    ratios = RatioManager(layer_axes, axis_name, trust_mask, "trust_mask", always_adapt)
    moments = adam.moments(moment_dtype, key)
    return drive(rule_at, moments, masters, ratios, decay_mask=mask)
