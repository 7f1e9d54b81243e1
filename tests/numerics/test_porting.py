"""The recipes of docs/porting.md."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import reference
from helpers import assert_close, gradients, masters, random_tree, run
from manual import defined_in
from recordings import CASES, FOLDER, FP16_ROUNDING, TOLERANCE

RECIPES = defined_in("docs/porting.md")

# The recording, the recipe, and the arguments that it takes from the manifest.
RECORDED = [
    ("mxnet2_multi_mp_defaults", "mxnet_lamb", ""),
    (
        "mxnet1_mp_phase_all_options",
        "mxnet_lamb",
        "beta1 beta2 epsilon wd bias_correction lower_bound upper_bound rescale_grad clip_gradient",
    ),
    ("mxnet1_mp_sgd_all_options", "mxnet_sgd", "momentum wd rescale_grad clip_gradient"),
    ("megengine_no_decay", "megengine_lamb", ""),
    (
        "megengine_large_always_adapt_half",
        "megengine_lamb",
        "betas eps bias_correction always_adapt",
    ),
    (
        "caffe2_half_storage_nesterov",
        "caffe2_fp16_sgd",
        "momentum nesterov weight_decay fp32_update",
    ),
    ("torch_sgd_nesterov", "torch_sgd", "momentum nesterov weight_decay"),
    ("timm_defaults", "timm_lamb", "weight_decay"),
    ("timm_defaults", "apex_lamb", "weight_decay"),
    (
        "timm_always_adapt_trust_clip",
        "timm_lamb",
        "betas eps weight_decay max_grad_norm trust_clip always_adapt",
    ),
]


@pytest.mark.parametrize(("name", "recipe", "arguments"), RECORDED)
def test_a_recipe_matches_its_recording(name, recipe, arguments):
    case = next(case for case in CASES if case["name"] == name)
    data, h = np.load(FOLDER / case["file"]), case["hyperparameters"]
    known = h | dict.fromkeys(["wd", "weight_decay"], h["weight_decay"][0])
    known |= {
        "epsilon": h.get("eps"),
        "betas": (h.get("beta1"), h.get("beta2")),
        "fp32_update": True,
    }
    rates = jnp.asarray(data["lr"][:, 0])
    tx = RECIPES[recipe](lambda count: rates[count], **{k: known[k] for k in arguments.split()})

    def row(key, t):
        return [data[f"{key}_{i}"][t] for i in range(len(case["shapes"]))]

    found = masters(run(tx, row("w", 0), [row("g", t) for t in range(case["steps"])]))
    wanted = row("master" if "master_0" in data else "w", -1)
    assert_close(found, wanted, FP16_ROUNDING if wanted[0].dtype == np.float16 else TOLERANCE)


W, GRADS = random_tree(0)["kernel"], [g["kernel"] for g in gradients(4)]


def test_keras():
    tx = RECIPES["keras_lamb"](0.1, weight_decay=0.2, clipvalue=0.5)
    clipped = np.clip(GRADS, -0.5, 0.5)
    wanted, _ = reference.lamb(W, clipped, 0.1, eps=1e-7, weight_decay=0.2, decoupled_decay=True)
    assert_close(run(tx, W, GRADS)[0], wanted)


def test_keras_defaults_to_no_decay():
    assert_close(
        run(RECIPES["keras_lamb"](0.1), W, GRADS)[0], reference.lamb(W, GRADS, 0.1, eps=1e-7)[0]
    )


@pytest.mark.parametrize(
    ("options", "limit"), [({}, 1), ({"bias_correction": False, "gradient_clipping": 0}, np.inf)]
)
def test_deepspeed(options, limit):
    w, m, v = reference.f64(W), 0, 0
    for t, g in enumerate(reference.f64(GRADS), start=1):
        g = g / max(1, np.linalg.norm(g) / limit)
        m, v = 0.9 * m + 0.1 * g, 0.99 * v + 0.01 * g * g
        u = m / np.sqrt(v + 1e-3) + 0.2 * w
        coefficient = np.clip(np.linalg.norm(w) / np.linalg.norm(u), 0.01, 0.9)
        correction = 1 if options else np.sqrt(1 - 0.99**t) / (1 - 0.9**t)
        w = w - 0.1 * correction * coefficient * u
    tx = RECIPES["deepspeed_lamb"](0.1, (0.9, 0.99), 1e-3, True, 0.2, max_coeff=0.9, **options)
    assert_close(run(tx, W, GRADS)[0], w)


def test_timm_groups_share_one_clipping_norm():
    params, grads = random_tree(0), gradients(4)
    groups = {name: {"lr": 0.01 * i, "weight_decay": 0.1} for i, name in enumerate(params, 1)}
    labels = {name: name for name in params}
    found, _ = run(RECIPES["timm_lamb_with_groups"](groups, labels), params, grads)
    norms = [np.sqrt(sum(np.sum(reference.f64(x) ** 2) for x in g.values())) for g in grads]
    for name, w in params.items():
        clipped = [reference.f64(g[name]) / max(1, n) for g, n in zip(grads, norms, strict=True)]
        assert_close(
            found[name], reference.lamb(w, clipped, groups[name]["lr"], weight_decay=0.1)[0]
        )


def test_mxnet_decays_scales_but_no_biases():
    tx = RECIPES["mxnet_sgd"](1.0, wd=0.5, mask=RECIPES["mxnet_default_mask"])
    params = dict.fromkeys(["kernel", "scale", "bias"], 1.0)
    assert run(tx, params, [dict.fromkeys(params, 0.0)])[0] == {
        "kernel": 0.5,
        "scale": 0.5,
        "bias": 1,
    }


def test_caffe2_with_a_master():
    w = W.astype(jnp.float16)
    found = masters(run(RECIPES["caffe2_multi_precision_sgd"](momentum=0.9), w, GRADS))
    assert_close(found, reference.sgd(w, GRADS, [0.1] * 4, 0.9, True, 0.0, True))


def test_apex_with_decay_in_the_gradient():
    w, seen = reference.f64(W), []
    for g in reference.f64(GRADS):
        seen.append(g / max(1, np.linalg.norm(g)) + 0.2 * w)
        w, _ = reference.lamb(W, seen, 0.1)
    assert_close(run(RECIPES["apex_lamb"](0.1, 0.2, adam_w_mode=False), W, GRADS)[0], w)


def test_keras_takes_masks_and_deepspeed_a_schedule():
    masked = RECIPES["keras_lamb"](0.1, weight_decay=0.2, mask=False)
    assert_close(run(masked, W, GRADS)[0], reference.lamb(W, GRADS, 0.1, eps=1e-7)[0])
    assert_close(*(run(RECIPES["deepspeed_lamb"](x), W, GRADS)[0] for x in (lambda _: 0.1, 0.1)))


WITH_MASTERS = [x for x in RECIPES if x.endswith(("_lamb", "_sgd")) and x != "momentum_sgd"]


@pytest.mark.parametrize("recipe", sorted(set(WITH_MASTERS) - {"caffe2_fp16_sgd"}))
def test_a_recipe_rounds_its_parameters_to_nearest(recipe):
    start = jnp.full(256, 1.5, jnp.float16)
    params, state = run(RECIPES[recipe](2e-3), start, [start])
    assert (masters((params, state)) != params).all()
    assert (masters((params, state)).astype(jnp.float16) == params).all()


def test_the_two_rules_of_momentum_differ_over_a_warm_up_as_the_manual_says():
    rate, grads = optax.linear_schedule(0, 1, 20), [jnp.ones(())] * 20
    ours, theirs = (run(f(rate, 0.9), 0.0, grads)[0] for f in (RECIPES["momentum_sgd"], optax.sgd))
    assert ours / theirs == pytest.approx(0.63, abs=0.005)
