"""LAMB's trust ratio, as a transform of its own."""

import optax
from jax import Array

from optax_lamb._engine import RatioPart, Rule, TrustRatioState, Values, step_leaves
from optax_lamb._engine.driver import required_params
from optax_lamb._engine.step import StoredMasters, updates_tree
from optax_lamb._math.formulas import Bounds, Scalar, TrustLimits, trust_ratio
from optax_lamb._store import Skip
from optax_lamb._tree import Params, Tree, checks
from optax_lamb._tree.per_leaf import PerLeaf


class TrustRule(Rule):
    """The formula in the docstring of `scale_by_trust_ratio`. Its update arrives as `x.grad`."""

    limits: TrustLimits

    def norm_operands(self, x: Values) -> tuple[Array, Array]:
        return x.weight, x.grad

    def ratio(self, weight_norm: Array, direction_norm: Array) -> Array:
        return trust_ratio(weight_norm, direction_norm, self.limits)

    def step(self, x: Values, ratio: Scalar) -> Array:
        return x.grad * ratio


def scale_by_trust_ratio(
    *,
    mask: PerLeaf = None,
    weight_norm_bounds: Bounds = (None, None),
    ratio_bounds: Bounds = (None, None),
    layer_axes: PerLeaf = None,
    axis_name: PerLeaf = None,
) -> optax.GradientTransformationExtraArgs:
    """Scales each leaf's update to the length of its weight, in at least float32:

        weight_norm = clip(norm(weight), *weight_norm_bounds)
        ratio = clip(weight_norm / norm(update), *ratio_bounds), or 1 if either norm is 0

    `mask` is `lamb`'s `trust_mask`: where it is False the ratio is 1. The other arguments are
    those of `lamb`. The state is a `TrustRatioState`.

    >>> tx = optax_lamb.scale_by_trust_ratio()
    >>> weight, update = jnp.array([3.0, 4.0]), jnp.array([0.0, 1.0])
    >>> tx.update(update, tx.init(weight), weight)[0]
    Array([0., 5.], dtype=float32)
    """
    rule = TrustRule(checks.trust_limits(weight_norm_bounds, ratio_bounds))
    ratios, no_masters = RatioPart(layer_axes, axis_name, mask), StoredMasters(None, {})

    def init(params: Tree) -> TrustRatioState:
        return ratios.init(Params(params))

    def update(updates: Tree, state: Tree, params: Tree = None, **_: object) -> tuple[Tree, Tree]:
        tree = required_params(params, updates)
        grads, layouts = tree.gradients(updates), ratios.read(tree, state, decaying=frozenset())
        results = step_leaves(rule, tree, grads, Skip(None), no_masters, layouts=layouts)
        return updates_tree(tree, results, updates, None), ratios.write(tree, state, results)

    return optax.GradientTransformationExtraArgs(init, update)
