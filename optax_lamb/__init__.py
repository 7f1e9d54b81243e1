"""LAMB, AdamW, float32 master weights and momentum SGD for Optax, right in every precision."""

import sys as _sys

from optax_lamb import ops
from optax_lamb._backend.norms import tree_norms
from optax_lamb._optim.adam import PackedAdamState, scale_by_adam
from optax_lamb._optim.adamw import adamw
from optax_lamb._optim.clipping import rescale_and_clip
from optax_lamb._optim.convert import convert_state
from optax_lamb._optim.lamb import lamb
from optax_lamb._optim.loss_scaling import LossScaleState, with_loss_scaling
from optax_lamb._optim.master import MasterWeightsState, with_master_weights
from optax_lamb._optim.precision import check_precision
from optax_lamb._optim.readers import loss_scale, trust_ratios
from optax_lamb._optim.saved import check_saved_state
from optax_lamb._optim.sgd import MomentumSgdState, momentum_sgd
from optax_lamb._optim.trust import TrustRatioState, scale_by_trust_ratio
from optax_lamb._optim.weights import master_params, set_master_params
from optax_lamb._tree.masks import exclude_by_name

__all__ = [
    "LossScaleState",
    "MasterWeightsState",
    "MomentumSgdState",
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

# A pickle names the module of each class. New ones name this one, and those of format 1 these four.
for _name in __all__:
    if _name.endswith("State"):
        globals()[_name].__module__ = __name__
for _name in ("_loss_scaling", "_master", "_sgd", "_trust"):
    _sys.modules[f"{__name__}.{_name}"] = _sys.modules[__name__]
