"""Adam's moments and direction: the first half of LAMB."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from optax_lamb._math.formulas import Scalar, square
from optax_lamb._optim.driver import Buffers, drive
from optax_lamb._optim.rule import Rule, Values
from optax_lamb._store import buffer_codec
from optax_lamb._tree import Tree, checks


class AdamRule(Rule):
    b1: Scalar
    b2: Scalar
    eps: Scalar
    eps_root: Scalar
    weights: Sequence[Scalar]  # Of the gradient in `mu`, and of its square in `nu`.
    corrections: Sequence[Scalar]  # Of their bias.

    def advance(self, x: Values) -> tuple[Array, ...]:
        (mu, nu), (for_mu, for_nu) = x.buffers, self.weights
        mu = self.b1 * mu + for_mu * x.grad
        return mu, self.b2 * nu + for_nu * square(x.grad).astype(nu.dtype)

    def direction(self, x: Values) -> Array:
        (mu, nu), (for_mu, for_nu) = x.buffers, self.corrections
        return mu * for_mu / (jnp.sqrt(nu * for_nu + self.eps_root) + self.eps)

    def step(self, x: Values, ratio: Scalar) -> Array:
        return self.direction(x)


def adam_rule(
    b1: Any, b2: Any, eps: Any, eps_root: Any, bias_correction: bool, grad_averaging: bool
) -> Callable[..., Any]:
    """Checks the options. The result makes a `kind` of `AdamRule`, after `count` steps."""
    b1, b2, eps, eps_root = map(checks.unwrapped, (b1, b2, eps, eps_root))
    checks.beta("b1", b1)
    checks.beta("b2", b2)
    checks.non_negative("eps", eps)
    checks.non_negative("eps_root", eps_root)
    betas, weights = (b1, b2), [1 - b1 if grad_averaging else 1.0, 1 - b2]

    def after(count: Array, kind: type[AdamRule] = AdamRule, **more: Any) -> AdamRule:
        powers = (jnp.asarray(b, float) ** optax.safe_increment(count).astype(float) for b in betas)
        corrections = [1 / (1 - x) for x in powers] if bias_correction else [1.0, 1.0]
        return kind(b1, b2, eps, eps_root, weights, corrections, **more)

    return after


def moments(rule: Callable[[Array], Rule], mask: Any, moment_dtype: Any, key: Any) -> Buffers:
    reason = " In float16 the second moment underflows."
    dtype = checks.dtype("moment_dtype", moment_dtype, ("float32", "bfloat16"), reason)
    codec, key = buffer_codec(dtype), checks.key(key)
    return Buffers(optax.ScaleByAdamState, rule, mask, codec, key, seeds_from_one=True)


def scale_by_adam(
    b1: Any = 0.9,
    b2: Any = 0.999,
    eps: Any = 1e-6,
    eps_root: Any = 0.0,
    *,
    bias_correction: bool = True,
    grad_averaging: bool = True,
    moment_dtype: Any = None,
    key: Any = 0,
) -> optax.GradientTransformationExtraArgs:
    """Adam's direction, computed and returned in at least float32. At step `t`, from 1:

        mu = b1 * mu + (1 - b1) * grad
        nu = b2 * nu + (1 - b2) * abs(grad)**2
        direction = (mu / (1 - b1**t)) / (sqrt(nu / (1 - b2**t) + eps_root) + eps)

    The arguments are those of `lamb`. The state is an `optax.ScaleByAdamState`. A leaf with no
    gradient, or that is not floating point, gets the direction None, which `with_master_weights`
    turns into no change.

    >>> tx = optax_lamb.scale_by_adam()
    >>> grad = jnp.array([300], jnp.float16)
    >>> direction, state = tx.update(grad, tx.init(grad))
    >>> round(direction.item(), 3)
    1.0
    """
    adam = adam_rule(b1, b2, eps, eps_root, bias_correction, grad_averaging)
    tx = drive(moments(adam, None, moment_dtype, key))

    def update(updates: Tree, state: Any, params: Tree = None, **_: Any) -> tuple[Tree, Any]:
        checks.state(state, optax.ScaleByAdamState)
        return tx.update(updates, state, state.mu if params is None else params)

    return tx._replace(update=update)
