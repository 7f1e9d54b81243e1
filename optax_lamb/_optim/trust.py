"""Which leaves have a trust ratio, and its log: the second half of LAMB."""

import hashlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from optax_lamb._backend.passes import Outcome
from optax_lamb._math.formulas import Bounds, TrustLimits
from optax_lamb._optim.driver import Gathered, drive
from optax_lamb._tree import Layout, Params, checks
from optax_lamb._tree.leaf import sharded_like
from optax_lamb._tree.paths import name_of


class TrustRatioState(NamedTuple):
    """The last step's trust ratios. Read them with `trust_ratios`; no step depends on them.

    They are not shaped like the parameters, because Flax NNX would give each scalar the sharding
    of its parameter.

    Attributes:
        ratios: float32. A constant 1, then one entry per leaf, in the order of the leaves' names.
        leaf_ids: uint32, two per entry of `ratios`: a hash of the leaf's name.
        layer_ratios: float32 arrays by leaf name, for the leaves that have `layer_axes`.

    >>> optax_lamb.scale_by_trust_ratio().init({"w": jnp.ones(3)}).ratios
    Array([1., 1.], dtype=float32)
    """

    ratios: Array
    leaf_ids: Array
    layer_ratios: Any


def leaf_ids(names: list[str]) -> np.ndarray:
    digests = (hashlib.blake2b(name.encode(), digest_size=8).digest() for name in names)
    return np.frombuffer(b"".join(digests), "<u4").reshape(-1, 2)


def logged_ratios(logs: list[TrustRatioState], ids: Any) -> tuple[Array, Array]:
    """The ratios of the leaves with these `ids`, and whether the logs know no other leaf."""
    known = jnp.concatenate([log.leaf_ids[1:] for log in logs])
    logged = jnp.concatenate([log.ratios[1:] for log in logs])
    matches = (ids[:, None] == known[None]).all(axis=-1)
    return jnp.where(matches, logged[None], 1).prod(axis=1), matches.any(axis=0).all()


class Trust(NamedTuple):
    """The `Part` for a `TrustRatioState`."""

    limits: TrustLimits
    layer_axes: Any
    axis_name: Any
    mask: Any
    argument: str = "mask"  # What the user knows `mask` as.
    always_adapt: bool = True

    def init(self, tree: Params) -> TrustRatioState:
        tree.mask(self.mask, self.argument)
        layers = _layers(tree.layouts(self.layer_axes, None))
        layer_ratios: Any = {name: jnp.ones(shape, jnp.float32) for name, shape in layers.items()}
        if self.layer_axes is not None and not tree.leaves:
            # optax.tree.map_params calls init on an empty tree, and needs a prefix of any state.
            layer_ratios = jnp.ones((), jnp.float32)
        ids = jnp.asarray(leaf_ids(_logged_names(tree)))
        return TrustRatioState(jnp.ones(len(ids), jnp.float32), ids, layer_ratios)

    def read(self, into: Gathered, state: TrustRatioState) -> TrustRatioState:
        (tree, leaves, step, _), state = into, checks.state(state, TrustRatioState)
        layouts = tree.layouts(self.layer_axes, self.axis_name)
        kept = {name: x.shape for name, x in state.layer_ratios.items()} if tree.leaves else {}
        if kept != _layers(layouts) or len(state.ratios) - 1 != len(layouts):
            raise ValueError(
                f"The state logs {len(state.ratios) - 1} leaves with layers {kept}, but there are "
                f"{len(layouts)} with layers {_layers(layouts)}. Call `init` on these parameters, "
                "with the same `layer_axes`."
            )
        for name, adapts in tree.mask(self.mask, self.argument).items():
            if adapts and (self.always_adapt or leaves[name].decays):
                leaves[name].layout = layouts[name]
        step.limits = self.limits.while_decaying(None if self.always_adapt else step.rule.decay)
        return state

    def write(self, tree: Params, state: TrustRatioState, outcome: Outcome) -> TrustRatioState:
        """One gather fills `ratios` from the old entries and the groups' vectors."""
        names, stepped = _logged_names(tree), list(outcome.results)
        source = {name: position for position, name in enumerate(names)} | dict.fromkeys(stepped, 0)
        pool, layer_ratios = [state.ratios], jax.tree.map(lambda x: x, state.layer_ratios)
        for name in [name for name in stepped if name in layer_ratios]:
            layer_ratios[name] = jnp.ones_like(layer_ratios[name])
        for members, ratios in outcome.measures.items():
            ratios = ratios.astype(jnp.float32)
            if ratios.ndim > 1:
                for name, ratio in zip(members, ratios, strict=True):
                    layer_ratios[name] = sharded_like(ratio, layer_ratios[name])
            else:
                source.update((name, at) for at, name in enumerate(members, sum(map(len, pool))))
                pool.append(ratios)
        ratios = jnp.concatenate(pool)[np.array([source[name] for name in names])]
        # In a saved state, two leaves whose paths are spelled alike may share one id.
        renamed = any(name != name_of(path) for name, path in tree.paths.items())
        ids = jnp.asarray(leaf_ids(names)) if renamed else state.leaf_ids
        return TrustRatioState(ratios, ids, layer_ratios)


def _logged_names(tree: Params) -> list[str]:
    return ["", *sorted(tree.floats)]


def _layers(layouts: dict[str, Layout]) -> dict[str, tuple[int, ...]]:
    return {k: tuple(x.shape[a] for a in x.layer_axes) for k, x in layouts.items() if x.layer_axes}


def scale_by_trust_ratio(
    *,
    mask: Any = None,
    weight_norm_bounds: Bounds = (None, None),
    ratio_bounds: Bounds = (None, None),
    layer_axes: Any = None,
    axis_name: Any = None,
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
    limits = checks.trust_limits(weight_norm_bounds, ratio_bounds)
    return drive(Trust(limits, layer_axes, axis_name, mask))
