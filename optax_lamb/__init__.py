"""LAMB, AdamW, float32 master weights and momentum SGD for Optax, right in every precision."""

from optax_lamb import ops
from optax_lamb._adam import adamw, scale_by_adam
from optax_lamb._analysis.precision import check_precision
from optax_lamb._base.leaf_options import exclude_by_name
from optax_lamb._clipping import rescale_and_clip
from optax_lamb._format import (
    LayerwiseState,
    LossScaleState,
    MasterWeightsState,
    MomentumSgdState,
    Packed2AdamState,
    PackedAdamState,
    TrustRatioState,
)
from optax_lamb._lamb import lamb
from optax_lamb._layerwise.streamed import streamed
from optax_lamb._layerwise.trainer import layerwise
from optax_lamb._loss_scaling import with_loss_scaling
from optax_lamb._master import with_master_weights
from optax_lamb._norms import tree_norms
from optax_lamb._sgd import momentum_sgd
from optax_lamb._state.access import loss_scale, master_params, set_master_params, trust_ratios
from optax_lamb._state.convert import convert_state
from optax_lamb._state.saved import check_saved_state
from optax_lamb._trust import scale_by_trust_ratio

__version__ = "0.4.0"
__all__ = [
    "LayerwiseState",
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
    "layerwise",
    "loss_scale",
    "master_params",
    "momentum_sgd",
    "ops",
    "rescale_and_clip",
    "scale_by_adam",
    "scale_by_trust_ratio",
    "set_master_params",
    "streamed",
    "tree_norms",
    "trust_ratios",
    "with_loss_scaling",
    "with_master_weights",
]
