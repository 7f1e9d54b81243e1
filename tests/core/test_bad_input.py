import jax
import jax.numpy as jnp
import optax
import pytest

import optax_lamb as ol
from helpers import BF16, F16

pytestmark = pytest.mark.effort("low")
NAN, ONE, SGD = float("nan"), jnp.ones(2), optax.sgd(0.1)
PARAMS = {"dense": {"kernel": jnp.ones((2, 3), BF16), "bias": jnp.ones(3, BF16)}}
FACTORIES = {
    "lamb": lambda **options: ol.lamb(**{"learning_rate": 0.1} | options),
    "adamw": lambda **options: ol.adamw(0.1, **options),
    "sgd": lambda **options: ol.momentum_sgd(0.1, **options),
    "caffe2": lambda **options: ol.momentum_sgd(
        0.1, **{"fp32_update": False, "master_weights": None} | options
    ),
    "adam": ol.scale_by_adam,
    "trust": ol.scale_by_trust_ratio,
    "clip": ol.rescale_and_clip,
    "master": lambda **options: ol.with_master_weights(SGD, **options),
    "scaling": lambda **options: ol.with_loss_scaling(SGD, **options),
    "op": lambda **options: ol.ops.lamb_update(
        **dict.fromkeys(["weight", "grad", "mu", "nu"], ONE)
        | {"step": 1, "learning_rate": 0.1}
        | options
    ),
}
BAD_VALUES = [
    ("lamb adam op", "b1", [1.0, -0.1, NAN, jnp.array(0.9, BF16), "0.9"]),
    ("lamb adam op", "b2", [1, 1 - 1e-12, jnp.array(0.5, F16), ONE / 2]),
    ("lamb adam op", "eps", [-1e-6, NAN]),
    ("lamb adam op", "eps_root", [-1e-6, NAN]),
    ("lamb sgd op", "weight_decay", [-0.1, NAN, None]),
    ("lamb op", "learning_rate", [NAN, ONE]),
    ("lamb trust op", "weight_norm_bounds", [(2, 1), (-1, None), (None, 0), 1.0]),
    ("lamb trust op", "ratio_bounds", [(2, 1), (None, NAN)]),
    ("lamb adam", "moment_dtype", [F16, "int8"]),
    ("lamb sgd", "master_weights", ["fp32", True]),
    ("lamb sgd master", "update_dtype", [jnp.int32, "half"]),
    ("lamb sgd adam master", "key", [0.5, None]),
    ("lamb adam op", "bias_correction", ["False", 0]),
    ("lamb adam op", "grad_averaging", ["False", None]),
    ("lamb op", "decoupled_decay", ["False"]),
    ("lamb op", "always_adapt", ["False"]),
    ("adamw adam sgd", "nesterov", ["False", 0.9]),
    ("sgd", "lr_in_momentum", ["False"]),
    ("sgd", "fp32_update", ["False"]),
    ("master", "storage", ["kahan"]),
    ("sgd", "momentum", [1.0, -0.1, None]),
    ("sgd", "momentum_dtype", [jnp.int16]),
    ("caffe2", "master_weights", ["float32"]),
    ("caffe2", "momentum_dtype", [jnp.float32]),
    ("caffe2", "lr_in_momentum", [False]),
    ("clip op", "rescale", [0, NAN]),
    ("clip op", "max_abs", [0, -1, NAN]),
    ("clip", "max_norm", [0, -1, NAN]),
    ("clip", "axis_name", ["x"]),
    ("scaling", "initial_scale", [0, NAN, 0.5, 2.0**30]),
    ("scaling", "min_scale", [0, 2.0**20]),
    ("scaling", "max_scale", [float("inf"), 2]),
    ("scaling", "growth_factor", [1, NAN]),
    ("scaling", "backoff_factor", [0, 1]),
    ("scaling", "growth_interval", [0, 2.5]),
    ("op", "step", [0, 1.5]),
    ("op", "grad", [jnp.ones(1), jnp.ones(2, int)]),
    ("op", "nu", [jnp.ones(2, F16)]),
]


@pytest.mark.parametrize(("factories", "argument", "values"), BAD_VALUES)
def test_a_bad_value_is_refused_by_name(factories, argument, values):
    for name in factories.split():
        for value in values:
            with pytest.raises((TypeError, ValueError), match=argument):
                FACTORIES[name](**{argument: value})


def with_leaves(**leaves):
    return {"dense": {k: v for k, v in (PARAMS["dense"] | leaves).items() if v is not ...}}


@pytest.mark.parametrize("name", ["lamb", "sgd", "adam", "trust", "master"])
@pytest.mark.parametrize(
    ("grads", "message"),
    [
        (with_leaves(kernel=jnp.ones(3)), r"'dense/kernel' has shape \(3,\)"),
        (with_leaves(bias=...), "no leaf 'dense/bias'"),
        (with_leaves(gain=ONE), "extra leaf 'dense/gain'"),
        (with_leaves(bias=jnp.ones(3, int)), "'dense/bias' is int32"),
        (with_leaves(bias=jnp.ones(3, complex)), "'dense/bias' is complex64"),
    ],
)
@pytest.mark.filterwarnings("ignore:.* keeps no master")
def test_a_gradient_must_fit(name, grads, message):
    tx = FACTORIES[name]()
    with pytest.raises((TypeError, ValueError), match=message):
        tx.update(grads, tx.init(PARAMS), PARAMS)


@pytest.mark.parametrize("name", ["lamb", "sgd", "trust", "master"])
@pytest.mark.filterwarnings("ignore:.* keeps no master")
def test_params_are_required(name):
    tx = FACTORIES[name]()
    with pytest.raises(ValueError, match="`params` is missing"):
        tx.update(PARAMS, tx.init(PARAMS))


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (lambda: ol.lamb(0.1).init(with_leaves(bias=jnp.ones(1, BF16))), "'dense/bias' has shape"),
        (
            lambda: ol.lamb(0.1).init(with_leaves(bias=jnp.ones(3))),
            "`residual` of leaf 'dense/bias'",
        ),
        (lambda: ol.lamb(0.1, master_weights="split").init(PARAMS), "='split'.*='float32'"),
        (lambda: ol.lamb(0.1, master_weights=None).init(PARAMS), "'stochastic' or None.*'float32'"),
        (lambda: ol.lamb(0.1, moment_dtype=BF16).init(PARAMS), "`mu` of leaf 'dense/bias'"),
        (lambda: ol.lamb(0.1, layer_axes=0).init(PARAMS), "same `layer_axes`"),
        (lambda: ol.momentum_sgd(0.1).init(PARAMS), "holds a MomentumSgdState"),
        (lambda: optax.lamb(0.1).init(PARAMS), "MasterWeightsState belongs"),
    ],
)
def test_a_state_must_fit(state, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ol.lamb(0.1).update(PARAMS, state(), PARAMS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": {"dense": {"kernel": True}}}, "`mask` has no entry for leaf 'dense/bias'"),
        ({"trust_mask": {"dense": True, "other": True}}, "`trust_mask` has an extra entry 'other'"),
        ({"mask": {"dense": jnp.ones(3, bool)}}, "one True or False for leaf 'dense/bias'"),
        ({"mask": {"dense": 0.5}}, "one True or False"),
        ({"layer_axes": 1}, "`layer_axes`.*'dense/bias'"),
        ({"layer_axes": (0, 0)}, "distinct"),
        ({"axis_name": "x"}, "`axis_name` 'x' is not an axis"),
        ({"update_dtype": F16}, "`update_dtype`.*'dense/bias'"),
        ({"learning_rate": lambda t: ONE}, "`learning_rate` must be one real number"),
    ],
)
def test_options_must_fit_the_parameters(options, message):
    tx = FACTORIES["lamb"](**options)
    with pytest.raises((TypeError, ValueError), match=message):
        tx.update(PARAMS, tx.init(PARAMS), PARAMS)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: FACTORIES["caffe2"]().init(PARAMS), "'dense/bias' is bfloat16"),
        (lambda: ol.lamb(0.1).init({"w": jnp.ones(1, jnp.float8_e4m3fn)}), "'w' is float8"),
        (lambda: ol.lamb(None, decoupled_decay=True), "needs a `learning_rate`"),
        (lambda: ol.exclude_by_name("*bias"), "regular expressions"),
        (lambda: ol.exclude_by_name(["bias"]), "one per argument"),
        (lambda: ol.loss_scale(SGD.init(ONE)), "with_loss_scaling"),
        (lambda: ol.loss_scale([FACTORIES["scaling"]().init(ONE)] * 2), "2 loss scales"),
        (lambda: ol.trust_ratios(SGD.init(ONE), ONE), "scale_by_trust_ratio"),
        (lambda: ol.trust_ratios(ol.lamb(0.1).init(PARAMS), {"w": ONE}), "`params` lacks"),
        (lambda: ol.master_params(ol.lamb(0.1).init(PARAMS), {"w": ONE}), "'dense/bias'"),
        (
            lambda: ol.master_params(optax.tree.cast(ol.lamb(0.1).init(PARAMS), F16), PARAMS),
            "float16 residual of 'dense/bias'",
        ),
        (lambda: ol.master_params(PARAMS, ol.lamb(0.1).init(PARAMS)), "in this order"),
    ],
)
def test_other_mistakes(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


NEGATIVE = {
    "max_norm": lambda x: ol.rescale_and_clip(max_norm=x),
    "max_abs": lambda x: ol.rescale_and_clip(max_abs=x),
    "rescale": ol.rescale_and_clip,
    "ratio_bounds": lambda x: ol.scale_by_trust_ratio(ratio_bounds=(None, x)),
    "weight_norm_bounds": lambda x: ol.scale_by_trust_ratio(weight_norm_bounds=(None, x)),
}


@pytest.mark.parametrize("name", NEGATIVE)
def test_a_traced_limit_below_zero_counts_as_zero_and_reverses_nothing(name):
    @jax.jit
    def updates(limit):
        tx, grads = NEGATIVE[name](limit), jnp.array([3.0, 4.0])
        return tx.update(grads, tx.init(grads), grads)[0]

    assert (updates(-1.0) == updates(0.0)).all() and (updates(-1.0) >= 0).all()
    assert (updates(1.0) > 0).all()
