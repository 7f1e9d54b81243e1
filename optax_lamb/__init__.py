"""LAMB, AdamW, float32 master weights and momentum SGD for Optax, right in every precision."""

import sys as _sys

from optax_lamb import ops
from optax_lamb._backend.norms import tree_norms
from optax_lamb._check.precision import check_precision
from optax_lamb._engine import MasterWeightsState, TrustRatioState
from optax_lamb._optimizers.adam import scale_by_adam
from optax_lamb._optimizers.adamw import adamw
from optax_lamb._optimizers.lamb import lamb
from optax_lamb._optimizers.sgd import MomentumSgdState, momentum_sgd
from optax_lamb._optimizers.trust import scale_by_trust_ratio
from optax_lamb._state.convert import convert_state
from optax_lamb._state.loss_scale import LossScaleState
from optax_lamb._state.masters import master_params, set_master_params
from optax_lamb._state.readers import loss_scale, trust_ratios
from optax_lamb._state.saved import check_saved_state
from optax_lamb._store.packed import Packed2AdamState, PackedAdamState
from optax_lamb._tree.masks import exclude_by_name
from optax_lamb._wrappers.clipping import rescale_and_clip
from optax_lamb._wrappers.loss_scaling import with_loss_scaling
from optax_lamb._wrappers.masters import with_master_weights

__all__ = [
    "LossScaleState",
    "MasterWeightsState",
    "MomentumSgdState",
    "Packed2AdamState",
    "PackedAdamState",
    "TrustRatioState",
    "adamw",
    "check_precision",
    "check_saved_state",
    "convert_state",
    "exclude_by_name",
    "lamb",
    "loss_scale",
    "master_params",
    "momentum_sgd",
    "ops",
    "rescale_and_clip",
    "scale_by_adam",
    "scale_by_trust_ratio",
    "set_master_params",
    "tree_norms",
    "trust_ratios",
    "with_loss_scaling",
    "with_master_weights",
]

# A pickle names the module of each class. So that it outlives a move of our files, the state
# classes claim to come from this one.
for _name in __all__:
    if _name.endswith("State"):
        globals()[_name].__module__ = __name__
# Pickles of format 1 name these four modules, so they lead here too.
for _name in ("_loss_scaling", "_master", "_sgd", "_trust"):
    _sys.modules[f"{__name__}.{_name}"] = _sys.modules[__name__]
