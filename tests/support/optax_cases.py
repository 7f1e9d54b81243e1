"""Optax's wrappers and optimizers, as the manual lists them."""

import numpy as np
import optax
import pytest
from optax import contrib

import optax_lamb as ol
from helpers import F32

RATE = 2e-4  # Steps are far smaller than the gaps of bfloat16.
LAMB = ol.lamb(RATE)


def after(transform):
    return optax.chain(LAMB, transform)


# Around `lamb`, these lose steps unless the whole stack is wrapped.
LOSING = {
    "scale_by_schedule": after(optax.scale_by_schedule(lambda step: 0.95**step)),
    "scale": after(optax.masked(optax.scale(0.1), {"w": True})),
    "reduce_on_plateau": after(contrib.reduce_on_plateau(0.5, patience=10)),
    "ema": after(optax.ema(0.9)),
    "schedule_free": contrib.schedule_free(ol.lamb(RATE, b1=0.0), RATE),
    "mechanize": contrib.mechanize(LAMB, s_init=1e-4),
}
# These have no masters that `master_params` could read, or keep sums in 16 bits.
TO_WRAP = {
    "lookahead": optax.lookahead(LAMB, sync_period=5, slow_step_size=0.5),
    "apply_every": after(optax.apply_every(4)),
}
EITHER_WAY = {
    "MultiSteps": optax.MultiSteps(LAMB, 2),
    "apply_if_finite": optax.apply_if_finite(LAMB, 3),
    "partition": optax.partition({"a": LAMB}, {"w": "a"}),
    "masked": optax.masked(LAMB, {"w": True}),
    "conditionally_mask": optax.conditionally_mask(LAMB, lambda step: step > 3),
    "inject_hyperparams": optax.inject_hyperparams(ol.lamb, hyperparam_dtype=F32)(RATE),
    "sam": contrib.sam(LAMB, optax.chain(contrib.normalize(), optax.sgd(1e-3))),
}
OPTAX = [
    *["adabelief", "adadelta", "adafactor", "adagrad", "adam", "adamax", "adamaxw", "adamw"],
    *["adan", "amsgrad", "fromage", "lamb", "lars", "lion", "noisy_sgd", "novograd"],
    *["optimistic_adam_v2", "optimistic_gradient_descent", "polyak_sgd", "radam", "rmsprop"],
    *["rprop", "sgd", "sign_sgd", "signum", "sm3", "yogi"],
]
OPTAX_OPTIONS = {"sgd": {"momentum": 0.9}, "noisy_sgd": {"key": 0}}
OWN_RATE = ["dadapt_adamw", "dog", "dowg", "prodigy"]
CONTRIB = [
    *OWN_RATE,
    *["acprop", "ademamix", "adopt", "galore", "madgrad", "momo", "momo_adam", "muon", "sophia"],
    *["cocob", "schedule_free_adamw", "schedule_free_sgd", "simplified_ademamix"],
]
EXTRA_ARGS = {
    "value": np.float32(1),
    "obj_fn": lambda params: optax.tree.norm(params, squared=True),
}


def listed_optimizer(name):
    """One of `OPTAX` or `CONTRIB`, with options that give them all steps of like size."""
    if not hasattr(module := contrib if name in CONTRIB else optax, name):
        pytest.skip("This Optax lacks it.")
    rates = {"adadelta": 1.0, "lars": 0.1, "rprop": 1e-6} | dict.fromkeys(OWN_RATE, 0.1)
    options = OPTAX_OPTIONS | {"cocob": {"alpha": 1e4}}  # That limits its steps, and no rate does.
    return getattr(module, name)(rates.get(name, RATE), **options.get(name, {}))
