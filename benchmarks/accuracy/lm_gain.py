"""How much of an fp32 run's gain in held-out loss the bf16 parameters of the LM example get.

It takes the example's flags, but for those of the schedule, clipping, micro-batches and offloading.
All runs start from the same weights, and see the same batches, of sequences drawn at random. With
--compute bfloat16, the fp32 run is the usual mixed precision. Each run's weights are judged in
float32 compute all the same, since bf16 would round those of the fp32 run and hide half its gain.
"""

import argparse
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh
from tqdm import trange

import finetune_lm
import optax_lamb
import train_bert
from benchmarks import workloads
from benchmarks.accuracy.bert_drift import unstacked_lamb
from finetune_lm import MODES
from support.llama import Config
from support.llama_files import Source
from support.lm_steps import Layerwise, Standard, Stepper, held_out_loss
from support.lm_text import Text

OURS = {
    "2-byte": MODES["2-byte"],
    "12-byte-undithered": {"dither": False},
    "12-byte": MODES["12-byte"],
    "3-byte-undithered": MODES["3-byte"] | {"dither": False},
    "3-byte": MODES["3-byte"],
}
DEFAULT_RUNS = ["optax-bf16", *OURS]
RUNS = [*DEFAULT_RUNS, "adafactor-bf16", "0-byte"]


def on_plain_dicts(tx: optax.GradientTransformation) -> optax.GradientTransformation:
    def update(grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
        updates, state = tx.update(nnx.to_pure_dict(grads), state, nnx.to_pure_dict(params))
        return nnx.State(updates), state

    return optax.GradientTransformation(lambda params: tx.init(nnx.to_pure_dict(params)), update)


def plan_run(name: str, args: argparse.Namespace, config: Config) -> Stepper:
    model = finetune_lm.abstract_model(
        args, config, jnp.float32 if name == "optax-fp32" else jnp.bfloat16
    )
    trained = nnx.LoRAParam if args.lora else nnx.Param
    options = {"learning_rate": args.learning_rate, "weight_decay": 0.0}
    is_lamb = args.optimizer == "lamb"
    kind = Layerwise if args.layerwise else Standard  # It refuses Optax's optimizers on bf16.
    if name == "0-byte":
        return kind(model, finetune_lm.optimizer(name, args.learning_rate, args.seed), trained)
    if name == "adafactor-bf16":
        tx = optax.adafactor(args.learning_rate, multiply_by_parameter_scale=False)
        return Standard(model, tx, trained, has_masters=False)
    if name in OURS:
        lamb = functools.partial(optax_lamb.lamb, layer_axes=layer_axes)
        factory: Any = lamb if is_lamb else optax_lamb.adamw
        return kind(model, factory(**options, **OURS[name], key=args.seed), trained)
    tx = on_plain_dicts(unstacked_lamb(**options)) if is_lamb else optax.adamw(**options)
    return Standard(model, tx, trained, has_masters=False)


def layer_axes(params: nnx.State) -> nnx.State:
    return nnx.State(train_bert.layer_axes(dict(params)))


class Snapshot(NamedTuple):
    loss: float
    loss_in_own_compute: float
    weights: list[np.ndarray]  # The trained parameters, on the host.


def snapshots(
    name: str, args: argparse.Namespace, source: Source, text: Text
) -> Iterator[Snapshot]:
    """One after each number of steps in --after."""
    mesh, stepper = Mesh(jax.devices(), ("data",)), plan_run(name, args, source.config)
    step, held_out = (
        stepper.trace(args.batch, args.length, mesh).lower().compile(),
        text.held_out(args.held_out_rows),
    )
    args.mode = name.removesuffix("-undithered")  # It says how the masters are stored.
    changing, frozen = finetune_lm.start(args, source, stepper, mesh)
    for first, last in zip([0, *args.after], args.after, strict=False):
        for done in trange(first + 1, last + 1, desc=name):
            rows = np.random.default_rng([args.seed, done]).choice(text.training, args.batch)
            changing, _ = jax.block_until_ready(step(changing, frozen, text.sequences(rows)))
        model = stepper.model(changing, frozen)
        weights = [np.array(x) for x in jax.tree.leaves(nnx.state(model, stepper.trained))]
        in_own_compute = float(held_out_loss(model, held_out))
        model.compute = "float32"
        yield Snapshot(float(held_out_loss(model, held_out)), in_own_compute, weights)


def distance(a: Snapshot, b: Snapshot) -> float:
    differences = (np.float32(x) - np.float32(y) for x, y in zip(a.weights, b.weights, strict=True))
    return float(np.sqrt(sum(np.square(x).sum(dtype=float) for x in differences)))


def main(argv: list[str] | None = None) -> None:
    parser = finetune_lm.argument_parser()
    parser.add_argument("--optimizer", choices=["adamw", "lamb"], default="adamw")
    parser.add_argument("--after", nargs="+", type=int, default=[40, 200], help="rising steps")
    parser.add_argument("--only", nargs="+", choices=RUNS, default=DEFAULT_RUNS)
    args = parser.parse_args(argv)
    source, text = finetune_lm.read_inputs(
        args, finetune_lm.Reading.of(None)._replace(is_marked=False)
    )
    source.open_weights()
    baseline, no_steps = "optax-fp32", argparse.Namespace(**vars(args))
    no_steps.after = [0]
    (start,) = snapshots(baseline, no_steps, source, text)
    wanted = list(snapshots(baseline, args, source, text))

    def row(name: str, steps: int, found: Snapshot, fp32: Snapshot) -> dict[str, Any]:
        gain = start.loss - fp32.loss
        return {
            "run": name,
            "steps": steps,
            "held-out loss": f"{found.loss:.5f}",
            "% of fp32's gain": 100 * (start.loss - found.loss) / gain,
            f"loss in {args.compute}": f"{found.loss_in_own_compute:.5f}",
            "distance, in fp32's moves": distance(found, fp32) / distance(start, fp32),
        }

    for name in [baseline, *args.only]:
        found = snapshots(name, args, source, text) if name in RUNS else wanted
        rows = [row(name, *x) for x in zip(args.after, found, wanted, strict=True)]
        losses = f"{start.loss:.5f}, or {start.loss_in_own_compute:.5f} in {args.compute}"
        workloads.print_table(f"From a held-out loss of {losses}", rows)


if __name__ == "__main__":
    main()
