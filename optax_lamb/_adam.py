"""Adam's moments and direction, which LAMB builds on too, and AdamW."""

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import DTypeLike

from optax_lamb._analysis.refusals import warn_of_missing_masters
from optax_lamb._base import checks
from optax_lamb._base.arrays import is_complex
from optax_lamb._base.formulas import Scalar, add_decay, square
from optax_lamb._base.leaf_options import PerLeaf
from optax_lamb._base.randomness import Key
from optax_lamb._base.trees import Params, Tree
from optax_lamb._step.driver import BufferManager, MasterManager, drive
from optax_lamb._step.rule import Record, Rule, Values
from optax_lamb._storage import registry
from optax_lamb._storage.buffers import USE_BFLOAT16, WIDE, NearestFirstBuffer


class Adam(Record):
    """The formula in the docstring of `scale_by_adam`, with the scalars of one step."""

    b1: Scalar
    b2: Scalar
    eps: Scalar
    eps_root: Scalar
    # These two are worked out before the betas become float32, which would cost them digits.
    one_minus_b1: Scalar
    one_minus_b2: Scalar
    mu_correction: Scalar  # 1 / (1 - b1**t)
    nu_correction: Scalar  # 1 / (1 - b2**t)

    def new_moments(self, mu: Array, nu: Array, grad: Array) -> tuple[Array, Array]:
        mu = self.b1 * mu + self.one_minus_b1 * grad
        nu = self.b2 * nu + self.one_minus_b2 * square(grad).astype(nu.dtype)
        return mu, nu

    def direction(self, mu: Array, nu: Array) -> Array:
        scale = jnp.sqrt(nu * self.nu_correction + self.eps_root) + self.eps
        return mu * self.mu_correction / scale


class AdamRule(Rule):
    adam: Adam
    nesterov_b1: Scalar | None  # The share of `mu` in Nesterov's step, or None for Adam's own.

    def new_buffers(self, x: Values) -> tuple[Array, Array]:
        mu, nu = x.buffers
        return self.adam.new_moments(mu, nu, x.grad)

    def step(self, x: Values, ratio: Scalar) -> Array:
        mu, nu = x.buffers
        if self.nesterov_b1 is not None:
            mu = self.nesterov_b1 * mu + self.adam.one_minus_b1 * x.grad
        return self.adam.direction(mu, nu)


class AdamOptions:
    """The options that `lamb`, `adamw` and `scale_by_adam` share, checked."""

    def __init__(
        self,
        b1: Scalar,
        b2: Scalar,
        eps: Scalar,
        eps_root: Scalar,
        bias_correction: bool = True,
        grad_averaging: bool = True,
    ) -> None:
        self.b1, self.b2, self.eps, self.eps_root = map(checks.as_scalar, (b1, b2, eps, eps_root))
        checks.beta("b1", self.b1)
        checks.beta("b2", self.b2)
        checks.non_negative("eps", self.eps)
        checks.non_negative("eps_root", self.eps_root)
        self._bias_correction = checks.boolean("bias_correction", bias_correction)
        self._grad_averaging = checks.boolean("grad_averaging", grad_averaging)

    def at(self, count: Array) -> Adam:
        """The scalars of the step that follows `count` others."""
        t = optax.safe_increment(count).astype(float)
        mu_correction, nu_correction = (
            1 / (1 - jnp.asarray(beta, float) ** t) if self._bias_correction else 1.0
            for beta in (self.b1, self.b2)
        )
        one_minus_b1 = 1 - self.b1 if self._grad_averaging else 1.0
        options = self.b1, self.b2, self.eps, self.eps_root
        return Adam(*options, one_minus_b1, 1 - self.b2, mu_correction, nu_correction)

    def nesterov_b1_at(self, count: Array) -> Scalar:
        """`mu` is used a step ahead, so it takes the next step's correction and not this one's."""
        next_correction = self.at(optax.safe_increment(count)).mu_correction
        return self.b1 * next_correction / self.at(count).mu_correction

    def moments(
        self, moment_dtype: DTypeLike | None, key: Key, mu_dtype: DTypeLike | None = None
    ) -> BufferManager:
        """The manager that stores the moments. If both dtypes are given, `moment_dtype` holds."""
        reason = " In float16 the second moment underflows."
        mu_dtype = checks.dtype("mu_dtype", mu_dtype)
        codec = registry.buffer_codec_for("moment_dtype", moment_dtype, "moments", reason)
        codec = codec or (WIDE if mu_dtype is None else NearestFirstBuffer(mu_dtype))
        codec.check_betas(self.b1, self.b2, self._grad_averaging)
        if codec.state_class is None:
            return BufferManager(optax.ScaleByAdamState, codec, checks.key(key))

        def refuse_complex(name: str, param: Array) -> None:
            if is_complex(param):
                raise TypeError(
                    f"Leaf '{name}' is complex, and has no {codec.option} moments. {USE_BFLOAT16}"
                )

        return BufferManager(codec.state_class, codec, checks.key(key), refuse_complex)


def scale_by_adam(
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    bias_correction: bool = True,
    grad_averaging: bool = True,
    moment_dtype: DTypeLike | None = None,
    key: Key = 0,
) -> optax.GradientTransformationExtraArgs:
    """Adam's direction, computed and returned in at least float32. At step `t`, from 1:

        mu = b1 * mu + (1 - b1) * grad
        nu = b2 * nu + (1 - b2) * abs(grad)**2
        direction = (mu / (1 - b1**t)) / (sqrt(nu / (1 - b2**t) + eps_root) + eps)

    The state is an `optax.ScaleByAdamState`, or with packed moments a `Packed2AdamState`. A leaf
    with no gradient, or that is not floating point, gets the direction None, which
    `with_master_weights` turns into no change. It keeps no masters, so `init` warns if it is given
    16-bit parameters.

    Args:
        b1: The decay of `mu`, in [0, 1).
        b2: The decay of `nu`, in [0, 1).
        eps: Added outside the square root.
        eps_root: Added inside it. Set it above 0 to differentiate through the update.
        mu_dtype: Keeps `mu` alone in this dtype, rounded to nearest as in Optax. `moment_dtype`
            saves more, has no bias, and overrules this.
        nesterov: True takes the direction from `b1 * mu + (1 - b1) * grad`, each term corrected
            for its own bias.
        bias_correction: False leaves out both divisions by `1 - b**t`.
        grad_averaging: False makes the first line `mu = b1 * mu + grad`.
        moment_dtype: None or float32 keeps the moments in 8 bytes, bfloat16 in 4, and `"packed2"`
            in 2. The last two are rounded stochastically. `"packed"` only opens saved states.
        key: An integer or a PRNG key that seeds stochastic rounding.

    Examples:
        >>> tx = optax_lamb.scale_by_adam()
        >>> grad = jnp.array([300], jnp.float16)
        >>> direction, state = tx.update(grad, tx.init(jnp.ones(1)))
        >>> round(direction.item(), 3)
        1.0
    """
    checks.boolean("nesterov", nesterov)
    adam = AdamOptions(b1, b2, eps, eps_root, bias_correction, grad_averaging)
    moments = adam.moments(moment_dtype, key, mu_dtype)

    def rule_at(count: Array) -> AdamRule:
        return AdamRule(adam.at(count), adam.nesterov_b1_at(count) if nesterov else None)

    tx = drive(rule_at, moments)

    def init(params: Tree) -> Tree:
        warn_of_missing_masters("scale_by_adam", Params(params))
        return tx.init(params)

    def update(updates: Tree, state: Tree, params: Tree = None, **_: object) -> tuple[Tree, Tree]:
        if params is None:  # As in Optax, they are optional here.
            params = _stand_in_params(checks.state(state, moments.state_class)[1])
        return tx.update(updates, state, params)

    return optax.GradientTransformationExtraArgs(init, update)


def _stand_in_params(moments: Tree) -> Tree:
    """Parameters for a rule that needs only their shapes and the dtype of their arithmetic."""
    tree = Params(moments, allow_quantized=True)
    narrow = {k: x for k, x in tree.leaves.items() if k not in tree.floats}
    return tree.unflatten(tree.floats | optax.tree.cast(narrow, jnp.float32))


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
    is its float32 master.

    Args:
        learning_rate: A number or a schedule.
        b1: The decay of `mu`, in [0, 1).
        b2: The decay of `nu`, in [0, 1).
        eps: Added outside the square root.
        eps_root: Added inside it. Set it above 0 to differentiate through the update.
        mu_dtype: Keeps `mu` alone in this dtype, rounded to nearest as in Optax. `moment_dtype`
            saves more, has no bias, and overrules this.
        weight_decay: A number or a schedule.
        mask: False where a leaf is not decayed: a tree, a prefix or a function of the parameters.
        nesterov: True takes the direction from `b1 * mu + (1 - b1) * grad`, each term corrected
            for its own bias.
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
        A transformation whose state is a `MasterWeightsState` around an `optax.ScaleByAdamState`,
        or with packed moments around a `Packed2AdamState`.

    Examples:
        >>> tx = optax_lamb.adamw(1e-3, master_weights="split8", moment_dtype="packed2")
        >>> state = tx.init(jnp.ones(1000, jnp.bfloat16))
        >>> sum(x.nbytes for x in jax.tree.leaves(state)) // 1000
        3
    """
    # -1 cancels the rule's minus.
    learning_rate_or_sign = -1.0 if learning_rate is None else learning_rate
    checks.rate_and_decay(learning_rate_or_sign, weight_decay)
    checks.boolean("nesterov", nesterov)
    options = AdamOptions(b1, b2, eps, eps_root)

    def rule_at(count: Array) -> AdamWRule:
        rate, decay = checks.rate_and_decay_at(count, learning_rate_or_sign, weight_decay)
        nesterov_b1 = options.nesterov_b1_at(count) if nesterov else None
        return AdamWRule(options.at(count), nesterov_b1, rate, weight_decay=decay)

    moments = options.moments(moment_dtype, key, mu_dtype)
    masters = MasterManager(
        master_weights, update_dtype, key, dither, has_learning_rate=learning_rate is not None
    )
    return drive(rule_at, moments, masters, decay_mask=mask)
