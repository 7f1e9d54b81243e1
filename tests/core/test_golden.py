"""Runs recorded from MXNet, MegEngine, Caffe2, timm and PyTorch; see tests/golden/README.md."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_lamb as ol
import reference
from helpers import F16, stepper
from recordings import CASES, FOLDER, FP16_ROUNDING, TOLERANCE


def options(case):
    h = case["hyperparameters"]
    if case["rule"] == "momentum_sgd":
        return {
            "momentum": h["momentum"],
            "nesterov": h["nesterov"],
            "lr_in_momentum": h["lr_in_buffer"],
        }
    same = ("eps", "bias_correction", "grad_averaging", "decoupled_decay", "always_adapt")
    return {name: h[name] for name in same} | {
        "b1": h["beta1"],
        "b2": h["beta2"],
        "weight_norm_bounds": (h["lower_bound"], h["upper_bound"]),
        "ratio_bounds": (None, 1.0 if h["trust_clip"] else None),
    }


def through_ops(case, data):
    """Yields `(key, row, value)` for everything that a run from row 0 computes."""
    h, tensors = case["hyperparameters"], range(len(case["shapes"]))
    weight_key = "master" if "master_0" in data else "w"
    keys = [weight_key, *(["m", "v"] if case["rule"] == "lamb" else ["buf"])]
    sign = {"buf": h.get("buffer_sign")}
    now = [[data[f"{k}_{i}"][0] * sign.get(k, 1) for k in keys] for i in tensors]
    for t in range(case["steps"]):
        rescale = h["rescale_grad"]
        if h.get("max_grad_norm"):
            norm = np.sqrt(sum((data[f"g_{i}"][t] ** 2).sum() for i in tensors))
            rescale = min(1, h["max_grad_norm"] / norm)
        for i in tensors:
            (w, *buffers), g, rate = now[i], data[f"g_{i}"][t], data["lr"][t, i : i + 1]
            given = options(case) | {"rescale": rescale, "max_abs": h["clip_gradient"]}
            given["weight_decay"] = float(data["wd"][i])
            if case["rule"] == "momentum_sgd":
                step, trace, w = ol.ops.momentum_sgd_update(w, g, *buffers, rate, **given)
                now[i] = [w, trace]
                yield f"step_{i}", t, step
            elif f"u_{i}" in data:
                bounds = {name: given.pop(name) for name in ("weight_norm_bounds", "ratio_bounds")}
                del given["decoupled_decay"], given["always_adapt"]
                u, *buffers = ol.ops.lamb_phase1(w, g, *buffers, data["t"][t, i], **given)
                norms = (np.linalg.norm(x).reshape(1) for x in (w, u))
                now[i] = [ol.ops.lamb_phase2(w, u, *norms, rate, **bounds), *buffers]
                yield f"u_{i}", t, u
            else:
                now[i] = ol.ops.lamb_update(w, g, *buffers, h["first_step"][i] + t, rate, **given)
            for key, value in zip(keys, now[i], strict=True):
                yield f"{key}_{i}", t + 1, value * sign.get(key, 1)


def through_transforms(case, data, dither=False):
    h, is_lamb = case["hyperparameters"], case["rule"] == "lamb"
    names = [str(i) for i in range(len(case["shapes"]))]
    fields = {"m": "mu", "v": "nu"} if is_lamb else {"buf": "trace"}
    sign = h.get("buffer_sign", 1)
    first = {name: h["first_step"][int(name)] - 1 if is_lamb else 0 for name in names}
    # Tensors that share a rate, a decay and a step count share one optimizer.
    settings = {
        name: (h["lr"][int(name)], h["weight_decay"][int(name)], first[name]) for name in names
    }
    labels = {name: min(n for n in names if settings[n] == settings[name]) for name in names}

    def optimizer(label):
        rates = jnp.asarray(data["lr"][:, int(label)])
        given = options(case) | {"weight_decay": settings[label][1], "dither": dither}
        if case["dtypes"].get("buf") == "float16":
            given |= {"master_weights": None, "momentum_dtype": F16}
        factory = ol.lamb if is_lamb else ol.momentum_sgd
        return factory(lambda count: rates[count - first[label]], **given)

    def row(key, t):
        return {name: jnp.asarray(data[f"{key}_{name}"][t]) for name in names}

    clip = ol.rescale_and_clip(
        h["rescale_grad"], max_abs=h["clip_gradient"], max_norm=h.get("max_grad_norm")
    )
    tx = optax.chain(clip, optax.partition({x: optimizer(x) for x in labels.values()}, labels))
    params = row("w", 0)
    state = tx.init(params)
    groups = state[1].inner_states
    for label, group in groups.items():
        groups[label] = optax.tree.set(group, count=jnp.int32(first[label]))
    for name, label in labels.items():
        for key, field in fields.items():
            optax.tree.get(groups[label], field)[name] = sign * row(key, 0)[name]

    step = jax.jit(stepper(tx))
    for t in range(case["steps"]):
        params, state = step(params, state, row("g", t))
        for name, master in ol.master_params(state, params).items():
            yield f"master_{name}", t + 1, master
            yield f"w_{name}", t + 1, params[name]
            for key, field in fields.items():
                value = optax.tree.get(state[1].inner_states[labels[name]], field)[name]
                yield f"{key}_{name}", t + 1, sign * value


def worst_excess(results, data):
    """The largest error, in multiples of what is allowed, and where it is."""
    excess = {}
    for key, row, value in results:
        if key in data:
            wanted = data[key].astype(np.float64)
            allowed = FP16_ROUNDING if data[key].dtype == np.float16 else TOLERANCE
            error = np.abs(np.asarray(value, np.float64) - wanted[row]).max()
            excess[key, row] = error / (allowed * np.abs(wanted).max() + 1e-300)
    assert np.isfinite(list(excess.values())).all()
    return max((value, place) for place, value in excess.items())


def with_our_underflow(data):
    """Here only a master of zero has a parameter of zero."""
    for i in [key.removeprefix("master_") for key in data if key.startswith("master_")]:
        least = np.float16(2.0**-24 * np.sign(data[f"master_{i}"]))
        data[f"w_{i}"] = np.where(data[f"w_{i}"] == 0, least, data[f"w_{i}"])
    return data


def without_the_bug(case, data):
    """The weights that the float64 rule gives for the recorded inputs."""
    h, right = case["hyperparameters"], {}
    for i in range(len(case["shapes"])):
        start, grads = data[f"w_{i}"][0], h["rescale_grad"] * reference.f64(data[f"g_{i}"])
        given = options(case) | {"weight_decay": h["weight_decay"][i]}
        rows = [reference.lamb(start, grads[:t], h["lr"][i], **given)[0] for t in range(1, 11)]
        right[f"w_{i}"] = np.array([start, *rows]).astype(start.dtype)
        if f"master_{i}" in data:
            right[f"master_{i}"] = np.array([start, *rows])
    return right


routes = pytest.mark.parametrize("route", [through_ops, through_transforms])


def cases(follows_rule):
    chosen = [case for case in CASES if case["follows_rule"] == follows_rule]
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case["name"])


@pytest.mark.parametrize(
    "case",
    [x for x in CASES if x["follows_rule"] and "master_0" in np.load(FOLDER / x["file"])],
    ids=lambda case: case["name"],
)
def test_the_default_dither_changes_no_recorded_master_or_buffer(case):
    data = dict(np.load(FOLDER / case["file"]))
    results = [x for x in through_transforms(case, data, True) if not x[0].startswith("w_")]
    excess, place = worst_excess(results, data)
    assert excess <= 1, place


@routes
@cases(follows_rule=True)
def test_recordings_match(case, route):
    data = dict(np.load(FOLDER / case["file"]))
    results = list(route(case, data))
    excess, place = worst_excess(results, with_our_underflow(data))
    assert excess <= 1, place


@routes
@cases(follows_rule=False)
def test_recordings_of_bugs_give_the_right_value_instead(case, route):
    data = dict(np.load(FOLDER / case["file"]))
    results, right = list(route(case, data)), without_the_bug(case, data)
    excess, place = worst_excess(results, with_our_underflow(right))
    assert excess <= 1, place
    recorded = [(key, row, data[key][row]) for key in right for row in range(11)]
    assert worst_excess(recorded, right)[0] > 1


def test_all_recordings_are_present():
    assert [case["follows_rule"] for case in CASES].count(True) == 38
    assert len(CASES) == 44
