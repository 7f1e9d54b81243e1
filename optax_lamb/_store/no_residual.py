"""The master codecs that store nothing beside the parameter."""

import jax.numpy as jnp
from jax import Array

from optax_lamb._math import randomness
from optax_lamb._math.rounding import round_with_noise
from optax_lamb._store.master_codec import MasterCodec, Move
from optax_lamb._store.registry import register


@register
class NearestWeights(MasterCodec):
    """Rounds each new weight to nearest, which loses any step under half a gap."""

    option = None


@register
class StochasticWeights(MasterCodec):
    """Rounds each new weight up or down at random, so that it is right in expectation."""

    option = "stochastic"
    is_random = True

    def update_for(self, move: Move) -> Array:
        # Where the step nearly cancels the weight, the gaps around the result are much finer than
        # a 16-bit update can resolve. There we round the step and not the result. That has no bias
        # either, because adding such a step is exact.
        assert move.seed is not None
        cancels = abs(move.master) <= jnp.minimum(abs(move.param), abs(move.step))
        cancels &= move.update_dtype == move.dtype
        noise = randomness.random_bits(move.seed, move.param.shape)
        rounded = round_with_noise(jnp.where(cancels, move.step, move.master), move.dtype, noise)
        return jnp.where(cancels, rounded, move.update_to(rounded))


class RoundedSteps(MasterCodec):
    """For a rule whose steps are already values of the parameter's dtype. No option asks for it."""

    def update_for(self, move: Move) -> Array:
        # After a float32 update is added, XLA may drop the rounding of the sum. So in that case the
        # update must lead exactly to the rounded weight, as the base class's does.
        return move.step if move.update_dtype == move.dtype else super().update_for(move)
