"""The runs that the checkpoint tests save. As a program, it restores and continues them."""

import sys
from pathlib import Path

import jax
import optax
import orbax.checkpoint as ocp
from flax import serialization

import optax_lamb as ol
from helpers import BF16, F16, F32, OPTIMIZERS, dtype_for, gradients, random_tree, run, stepper

RATE = optax.linear_schedule(0.02, 0.01, 4)
CASES = {name: factory(RATE) for name, factory in OPTIMIZERS.items()}
CASES["lamb-layers"] = ol.lamb(RATE, layer_axes={"half": 0, "full": None})
CASES["own-adamw-mu"] = ol.adamw(RATE, mu_dtype=BF16)
CASES["fp16-split8"] = ol.adamw(RATE, master_weights="split8", moment_dtype="packed2")


def inputs(name):
    """The parameters and four gradients, of half-precision and float32 leaves."""
    dtypes = {"half": dtype_for(name), "full": F16 if name == "sgd-caffe2" else F32}
    shapes = {"kernel": (3, 4), "bias": (4,)}
    params = {key: random_tree(0, dtype, shapes) for key, dtype in dtypes.items()}
    return params, [
        optax.tree.cast_like(dict.fromkeys(dtypes, g), params) for g in gradients(4, F32, shapes)
    ]


def template(name):
    params, _ = inputs(name)
    return optax.tree.zeros_like(params), CASES[name].init(params)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    targets = {name: template(name) for name in CASES}
    restored = {
        "orbax": ocp.StandardCheckpointer().restore(folder / "orbax", targets),
        "flax": serialization.from_bytes(targets, (folder / "flax").read_bytes()),
    }
    ends = {}
    for name, tx in CASES.items():
        step = jax.jit(stepper(tx))
        for tool, trees in restored.items():
            params, state = jax.device_get(trees[name])
            grads = inputs(name)[1][2:]
            ends[f"{tool} {name}"] = run(tx, params, grads, state, lambda _, f=step: f)
    (folder / "ends").write_bytes(serialization.to_bytes(ends))
