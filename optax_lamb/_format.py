"""The classes of our states. Their fields are the format of saved state, and never change.

A pickle names the module of each class, so this file must keep its name and place too.
"""

import hashlib
from typing import NamedTuple

import numpy as np
from jax import Array

from optax_lamb._base.trees import Tree


class MasterWeightsState(NamedTuple):
    """The state of `with_master_weights`, and so of `lamb`, `adamw` and `momentum_sgd`.

    Attributes:
        residual: Shaped like the parameters. float32: `master - param`. int16 (`"split"`): the
            same in float32 steps, positive away from zero. int8 (`"split8"`): the same in 256ths of
            the ULP between 16-bit values. None: the leaf has no master.
        rounding_step: int32. The number of steps taken, which seeds stochastic rounding.
        inner_state: The state of the inner optimizer.

    Examples:
        >>> params = {"bf16": jnp.ones(2, jnp.bfloat16), "fp32": jnp.ones(2)}
        >>> optax_lamb.lamb(1e-3).init(params).residual
        {'bf16': Array([0., 0.], dtype=float32), 'fp32': None}
    """

    residual: Tree
    rounding_step: Array
    inner_state: Tree


class TrustRatioState(NamedTuple):
    """The last step's trust ratios. Read them with `trust_ratios`; no step depends on them.

    They are not shaped like the parameters, because Flax NNX would give each scalar the sharding
    of its parameter.

    Attributes:
        ratios: float32. A constant 1, then one entry per leaf, in the order of the leaves' names.
        leaf_ids: uint32, two per entry of `ratios`: a hash of the leaf's name.
        layer_ratios: float32 arrays by leaf name, for the leaves that have `layer_axes`.

    Examples:
        >>> optax_lamb.scale_by_trust_ratio().init({"w": jnp.ones(3)}).ratios
        Array([1., 1.], dtype=float32)
    """

    ratios: Array
    leaf_ids: Array
    layer_ratios: Tree


def leaf_ids(names: list[str]) -> np.ndarray:
    """A 64-bit hash of each name, as two uint32. A state can hold those, but no text."""
    digests = (hashlib.blake2b(name.encode(), digest_size=8).digest() for name in names)
    return np.frombuffer(b"".join(digests), "<u4").reshape(-1, 2)


class MomentumSgdState(NamedTuple):
    """The state of `momentum_sgd`, inside its `MasterWeightsState`.

    Attributes:
        count: int32. The number of steps taken.
        trace: The momentum buffer, shaped like the parameters.

    Examples:
        >>> optax_lamb.momentum_sgd(0.1).init(jnp.ones(2, jnp.float16)).inner_state.trace
        Array([0., 0.], dtype=float32)
    """

    count: Array  # type: ignore[assignment]  # Hides tuple.count, as in Optax.
    trace: Tree


class LossScaleState(NamedTuple):
    """The state of `with_loss_scaling`.

    Attributes:
        scale: float32. What to multiply the next loss by.
        finite_steps: int32. Finite steps since one was skipped.
        total_skipped: int32. Steps skipped in all.
        consecutive_skipped: int32. Steps skipped since the last finite one.
        inner_state: The state of the inner optimizer.

    Examples:
        >>> tx = optax_lamb.with_loss_scaling(optax.sgd(0.1))
        >>> _, state = tx.update(jnp.array([jnp.inf]), tx.init(jnp.ones(1)))
        >>> int(state.total_skipped), float(state.scale)
        (1, 16384.0)
    """

    scale: Array
    finite_steps: Array
    total_skipped: Array
    consecutive_skipped: Array
    inner_state: Tree


class LayerwiseState(NamedTuple):
    """The state of `layerwise`: two states of its optimizer, for the stacked leaves and the others.

    A leaf is stacked if the loss scans over it.

    Attributes:
        shared_state: For the other leaves, with an `optax.MaskedNode` for each stacked one.
        layers_state: The other way round. Its arrays are stacked like the layers, but a scalar that
            belongs to no leaf, such as a count, is kept once.

    Examples:
        >>> def loss_fn(params, batch):
        ...     return jax.lax.scan(lambda x, w: (x * w, None), params[0], params[1])[0].sum()
        >>> trainer = optax_lamb.layerwise(optax_lamb.adamw(1e-3), loss_fn)
        >>> state = trainer.init((jnp.ones(4), jnp.ones((12, 4))), None)
        >>> optax.tree.get(state.layers_state, "mu")[1].shape
        (12, 4)
    """

    shared_state: Tree
    layers_state: Tree


class Packed2AdamState(NamedTuple):
    """Takes the place of `optax.ScaleByAdamState` with `moment_dtype="packed2"`.

    Attributes:
        count: int32. The number of steps taken.
        packed2: int16, shaped like the parameters. `convert_state` turns it into `mu` and `nu`.

    Examples:
        >>> optax_lamb.scale_by_adam(moment_dtype="packed2").init(jnp.ones(2))
        Packed2AdamState(count=Array(0, dtype=int32), packed2=Array([0, 0], dtype=int16))
    """

    count: Array  # type: ignore[assignment]  # Hides tuple.count, as in Optax.
    packed2: Tree


class PackedAdamState(NamedTuple):
    """The moments of a saved run with `moment_dtype="packed"`, which can no longer take a step.

    Attributes:
        count: int32. The number of steps taken.
        moments: uint16, shaped like the parameters. `convert_state` carries it over to any other.

    Examples:
        >>> optax_lamb.scale_by_adam(moment_dtype="packed").init(jnp.ones(2))
        PackedAdamState(count=Array(0, dtype=int32), moments=Array([0, 0], dtype=uint16))
    """

    count: Array  # type: ignore[assignment]  # Hides tuple.count, as in Optax.
    moments: Tree
