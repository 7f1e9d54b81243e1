"""LAMB's trust ratio, as a transform of its own."""

from collections.abc import Sequence

import jax.numpy as jnp
import optax
from jax import Array

from optax_lamb._analysis.refusals import warn_of_missing_masters
from optax_lamb._base import checks
from optax_lamb._base.formulas import Bounds, Scalar, TrustLimits, cast_like, root, trust_ratio
from optax_lamb._base.leaf_options import PerLeaf
from optax_lamb._base.trees import Params, Tree
from optax_lamb._format import TrustRatioState
from optax_lamb._step.driver import RatioManager, required_params, step_leaves, updates_tree
from optax_lamb._step.rule import Rule, Stages, Values
from optax_lamb._step.skipping import Skip


class TrustRule(Rule):
    """The formula in the docstring of `scale_by_trust_ratio`. Its update arrives as `x.grad`."""

    limits: TrustLimits
    min_norm: Scalar

    def norm_operands(self, x: Values) -> tuple[Array, Array]:
        return x.weight, x.grad

    def measure(self, sums_of_squares: Sequence[Array]) -> Array:
        norms = map(root, sums_of_squares)
        weight_norm, update_norm = (jnp.maximum(x, cast_like(x, self.min_norm)) for x in norms)
        return trust_ratio(weight_norm, update_norm, self.limits)

    def step(self, x: Values, ratio: Scalar) -> Array:
        return x.grad * ratio


def scale_by_trust_ratio(
    min_norm: Scalar = 0.0,
    trust_coefficient: Scalar = 1.0,
    eps: Scalar = 0.0,
    *,
    mask: PerLeaf = None,
    weight_norm_bounds: Bounds = (None, None),
    ratio_bounds: Bounds = (None, None),
    layer_axes: PerLeaf = None,
    axis_name: PerLeaf = None,
) -> optax.GradientTransformationExtraArgs:
    """Scales each leaf's update to the length of its weight, in at least float32:

        weight_norm = clip(max(norm(weight), min_norm), *weight_norm_bounds)
        update_norm = max(norm(update), min_norm)
        ratio = trust_coefficient * weight_norm / (update_norm + eps)
        ratio = clip(ratio, *ratio_bounds), or 1 if either norm is 0

    `mask` is `lamb`'s `trust_mask`: where it is False the ratio is 1. The arguments after it are
    those of `lamb`. The state is a `TrustRatioState`. It keeps no masters, so `init` warns if it is
    given 16-bit parameters.

    Examples:
        >>> tx = optax_lamb.scale_by_trust_ratio()
        >>> weight, update = jnp.array([3.0, 4.0]), jnp.array([0.0, 1.0])
        >>> tx.update(update, tx.init(weight), weight)[0]
        Array([0., 5.], dtype=float32)
    """
    min_norm, coefficient, eps = map(checks.as_scalar, (min_norm, trust_coefficient, eps))
    checks.non_negative("min_norm", min_norm)
    checks.non_negative("trust_coefficient", coefficient)
    checks.non_negative("eps", eps)
    limits = checks.trust_limits(weight_norm_bounds, ratio_bounds)
    rule = TrustRule(limits._replace(coefficient=coefficient, eps=eps), min_norm)
    ratios = RatioManager(layer_axes, axis_name, mask)

    def init(params: Tree) -> TrustRatioState:
        tree = Params(params)
        warn_of_missing_masters("scale_by_trust_ratio", tree)
        return ratios.init(tree)

    def update(updates: Tree, state: Tree, params: Tree = None, **_: object) -> tuple[Tree, Tree]:
        tree = required_params(params, updates)
        grads, layouts = tree.gradients(updates), ratios.read(tree, state, decaying=())
        results = step_leaves(Stages(rule), tree, grads, Skip(None), layouts=layouts)
        return updates_tree(tree, results, updates, None), ratios.write(tree, state, results)

    return optax.GradientTransformationExtraArgs(init, update)
