"""Adam's moments and direction: the first half of LAMB and of AdamW."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from optax_lamb._math.formulas import Scalar, square
from optax_lamb._optim.driver import Buffers, drive
from optax_lamb._optim.rule import Rule, Values
from optax_lamb._store import INSTEAD, PackedMoments, buffer_codec, check_packable
from optax_lamb._tree import Params, Tree, checks, dtype_of, is_half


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


class PackedAdamState(NamedTuple):
    """Takes the place of `optax.ScaleByAdamState` with `moment_dtype="packed"`.

    Attributes:
        count: int32. The number of steps taken.
        moments: uint16, shaped like the parameters. `convert_state` turns it into `mu` and `nu`.

    >>> optax_lamb.scale_by_adam(moment_dtype="packed").init(jnp.ones(2))
    PackedAdamState(count=Array(0, dtype=int32), moments=Array([0, 0], dtype=uint16))
    """

    count: Array  # type: ignore[assignment]  # Hides tuple.count, as in Optax.
    moments: Tree


class _Packed(Buffers):
    def check(self, tree: Params) -> None:
        for name, leaf in tree.floats.items():
            if jnp.issubdtype(dtype_of(leaf), jnp.complexfloating):
                raise TypeError(f"Leaf '{name}' is complex, and has no packed moments. {INSTEAD}")


class Adam:
    """The options that `lamb`, `adamw` and `scale_by_adam` share, checked."""

    def __init__(
        self, b1: Any, b2: Any, eps: Any, eps_root: Any, corrects: Any = True, averages: Any = True
    ) -> None:
        self.b1, self.b2, self.eps, self.eps_root = map(checks.unwrapped, (b1, b2, eps, eps_root))
        checks.beta("b1", self.b1)
        checks.beta("b2", self.b2)
        checks.non_negative("eps", self.eps)
        checks.non_negative("eps_root", self.eps_root)
        self._corrects, self._averages = bool(corrects), bool(averages)

    def corrections(self, count: Array) -> list[Scalar]:
        """For the bias of each moment, in the step that follows `count` others."""
        step = optax.safe_increment(count).astype(float)
        powers = (jnp.asarray(beta, float) ** step for beta in (self.b1, self.b2))
        return [1 / (1 - x) for x in powers] if self._corrects else [1.0, 1.0]

    def rule(self, count: Array, kind: Any = AdamRule, **more: Any) -> Any:
        """That step's `AdamRule`, of this `kind`."""
        weights = [1 - self.b1 if self._averages else 1.0, 1 - self.b2]
        options = self.b1, self.b2, self.eps, self.eps_root
        return kind(*options, weights, self.corrections(count), **more)

    def moments(self, rule: Callable[[Array], Rule], mask: Any, dtype: Any, key: Any) -> Buffers:
        if isinstance(dtype, str) and dtype == "packed":
            check_packable(self.b1, self.b2, self._averages)
            return _Packed(PackedAdamState, rule, mask, PackedMoments(), checks.key(key))
        reason = " It may also be 'packed'. In float16 the second moment underflows."
        codec = buffer_codec(checks.dtype("moment_dtype", dtype, ("float32", "bfloat16"), reason))
        kind, key = optax.ScaleByAdamState, checks.key(key)
        return Buffers(kind, rule, mask, codec, key, seeds_from_one=True)


def warning_of_no_rate(tx: Any) -> optax.GradientTransformationExtraArgs:
    def init(params: Tree) -> Any:
        if any(map(is_half, Params(params).floats.values())):
            warnings.warn(
                "With `learning_rate=None`, the steps of half-precision leaves never reach their "
                "masters. Put the whole chain inside `with_master_weights`.",
                stacklevel=2,
            )
        return tx.init(params)

    return tx._replace(init=init)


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

    The arguments are those of `lamb`. The state is an `optax.ScaleByAdamState` or a
    `PackedAdamState`. A leaf with no gradient, or that is not floating point, gets the direction
    None, which `with_master_weights` turns into no change.

    >>> tx = optax_lamb.scale_by_adam()
    >>> grad = jnp.array([300], jnp.float16)
    >>> direction, state = tx.update(grad, tx.init(grad))
    >>> round(direction.item(), 3)
    1.0
    """
    adam = Adam(b1, b2, eps, eps_root, bias_correction, grad_averaging)
    tx = drive(moments := adam.moments(adam.rule, None, moment_dtype, key))

    def update(updates: Tree, state: Any, params: Tree = None, **_: Any) -> tuple[Tree, Any]:
        if params is None:  # Only their shapes count.
            is_packed = type(checks.state(state, moments.kind)) is PackedAdamState
            params = optax.tree.cast(state.moments, jnp.float32) if is_packed else state.mu
        return tx.update(updates, state, params)

    return tx._replace(update=update)
