"""Fine-tunes a pretrained language model of Llama's shape in bf16, on all visible devices.

Run the same command again to resume after an interruption, or with more --steps to go on.
"""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh
from matplotlib.ticker import MaxNLocator
from tqdm import trange

import optax_lamb
from support import common, fitting, lm_text, resuming
from support.llama import Config, Llama
from support.llama_files import Source
from support.lm_steps import Layerwise, Stepper, Usual, held_out_loss
from support.lm_text import Text
from support.lora import merge_adapters
from support.pretrained import Key

# The options of `optax_lamb.adamw`, named for the bytes of state per trained parameter.
MODES: dict[str, dict[str, Any]] = {
    "12-byte": {},
    "5-byte": {"master_weights": "split8", "moment_dtype": jnp.bfloat16},
    "3-byte": {"master_weights": "split8", "moment_dtype": "packed2"},
    "2-byte": {"master_weights": "stochastic", "moment_dtype": "packed2"},
}
RATE, LORA_RATE, LENGTH = 1e-5, 2e-4, 128


def schedule(args: argparse.Namespace) -> optax.Schedule:
    rate, warmup = args.learning_rate, args.warmup_steps or 0
    rise = optax.linear_schedule(rate / (warmup + 1), rate, warmup)
    if not args.decay_steps:
        return rise
    fall = optax.cosine_decay_schedule(rate, args.decay_steps - warmup)
    return optax.join_schedules([rise, fall], [warmup])


def abstract_model(args: argparse.Namespace, config: Config, dtype: Any) -> Llama:
    return nnx.eval_shape(lambda: Llama(config, args.lora, dtype, nnx.Rngs(0), args.compute))


def plan_runs(args: argparse.Namespace, config: Config) -> dict[str, Stepper]:
    """Ours, and with --compare, Optax's two. A weight decay or another optimizer goes here."""
    rate = schedule(args) if args.warmup_steps or args.decay_steps else args.learning_rate
    ours = optax_lamb.adamw(rate, weight_decay=0.0, **MODES[args.mode], key=args.seed)
    options = nnx.LoRAParam if args.lora else nnx.Param, args.micro_batches, args.max_norm
    kind = Layerwise if args.layerwise else Usual
    runs: dict[str, Stepper] = {
        args.mode: kind(abstract_model(args, config, jnp.bfloat16), ours, *options)
    }
    if args.compare:
        for name, dtype in (("optax-fp32", jnp.float32), ("optax-bf16", jnp.bfloat16)):
            model, tx = abstract_model(args, config, dtype), optax.adamw(rate, weight_decay=0.0)
            runs[name] = Usual(model, tx, *options, has_masters=False)
    return runs


def load_model(args: argparse.Namespace, source: Source, dtype: Any, mesh: Mesh) -> Llama:
    """Puts the weights on the devices one at a time. Only the adapters are drawn at random."""

    def draw() -> Llama:
        return Llama(source.config, args.lora, dtype, nnx.Rngs(args.seed), args.compute)

    graph, shapes = nnx.split(nnx.eval_shape(draw))
    adapters, base = nnx.split_state(shapes, nnx.LoRAParam, ...)
    for key, variable in nnx.to_flat_state(base):
        weight = source.read(key).astype(dtype)
        variable.set_value(jax.device_put(weight, common.shardings(weight, mesh)))
    layout = common.shardings(adapters, mesh)
    adapters = jax.jit(lambda: nnx.state(draw(), nnx.LoRAParam), out_shardings=layout)()
    return nnx.merge(graph, adapters, base)


def start(
    args: argparse.Namespace, source: Source, stepper: Stepper, mesh: Mesh
) -> tuple[Any, Any]:
    """The changing and the frozen tree of a new run, on the devices."""

    def finer_weight(key: Key, _: Any) -> np.ndarray | None:
        """Where a checkpoint has more bits than bf16, they start the masters."""
        weight = source.read(key)
        is_finer = weight.dtype != jnp.bfloat16 and (weight != weight.astype(jnp.bfloat16)).any()
        return weight if is_finer else None

    dtype = jax.tree.leaves(stepper.abstract)[0].dtype
    changing, frozen = stepper.init(load_model(args, source, dtype, mesh))
    if stepper.has_masters and not args.lora:
        weights = nnx.map_state(finer_weight, nnx.state(stepper.abstract))
        changing = stepper.with_masters(changing, frozen, weights)
    return jax.device_put(changing, common.shardings(changing, mesh)), frozen


def train(
    args: argparse.Namespace,
    source: Source,
    text: Text,
    name: str,
    stepper: Stepper,
    step: Any,
    mesh: Mesh,
) -> tuple[Llama, dict[int, float]]:
    """Trains from the last checkpoint, if there is one. Returns the held-out loss by step too."""
    held_out, rate_at = text.held_out(args.held_out_rows), schedule(args)
    log = args.out / ("metrics.jsonl" if stepper.has_masters else f"metrics-{name}.jsonl")
    with resuming.Checkpoints(args.out / "checkpoints" / name) as checkpoints:
        if (first := checkpoints.steps_done) > args.steps:
            raise SystemExit(f"--out {args.out} has done {first} steps. Give as many --steps.")
        changing, frozen = start(args, source, stepper, mesh)
        curve = np.full(args.steps + 1, np.nan)  # NaN where it was not evaluated.
        if first:
            changing, curve[: first + 1] = checkpoints.restore((changing, curve[: first + 1]))
        metrics = resuming.Metrics(log, first)
        if not first:
            curve[0] = held_out_loss(stepper.model(changing, frozen), held_out)
            metrics.add(0, held_out_loss=curve[0])
        last = curve[np.isfinite(curve)][-1]
        bar = trange(first + 1, args.steps + 1, initial=first, total=args.steps, desc=name)
        for done in bar:
            changing, (loss, norm) = step(changing, frozen, text.batch(args.seed, done, args.batch))
            found = {"loss": loss, "grad_norm": norm, "learning_rate": rate_at(done - 1)}
            is_saved = done % args.save_every == 0 or done == args.steps
            if done % args.evaluate_every == 0 or is_saved:
                last = curve[done] = held_out_loss(stepper.model(changing, frozen), held_out)
                found["held_out_loss"] = last
            if not np.isfinite(loss + norm + last):
                checkpoints.stop_for_divergence(done)
            metrics.add(done, **found)
            bar.set_postfix(loss=f"{loss:.3f}", held_out=f"{last:.4f}")
            if is_saved:
                checkpoints.save(done, (changing, curve[: done + 1]))
    print(f"{name}: held-out loss {curve[0]:.4f} -> {curve[-1]:.4f}")
    evaluated = {done: float(x) for done, x in enumerate(curve) if np.isfinite(x)}
    return stepper.model(changing, frozen), evaluated


def export(args: argparse.Namespace, source: Source, text: Text, model: Llama) -> None:
    model = merge_adapters(model, args.seed) if args.lora else model
    weights = {key: x[...] for key, x in nnx.to_flat_state(nnx.state(model))}
    source.export(args.out / "model", weights, jnp.bfloat16)
    loss = held_out_loss(model, text.held_out(args.held_out_rows))
    print(f"Saved bf16 weights with a held-out loss of {loss:.4f} in {args.out / 'model'}")


def plot(curves: dict[str, dict[int, float]], path: Path) -> None:
    figure, axes = common.new_plot()
    for (name, curve), style in zip(curves.items(), ("-", "--", "-."), strict=False):
        label = f"optax_lamb.adamw, bf16, {name} state"
        label = name.replace("optax-", "optax.adamw, ") if name.startswith("optax") else label
        axes.plot(
            *zip(*curve.items(), strict=True), style, label=f"{label}: {curve[max(curve)]:.3f}"
        )
    axes.set(xlabel="step", ylabel="held-out loss (nats per token)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend()
    common.save_plot(figure, path)


def argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add, count = parser.add_argument, common.positive_int
    add("--text", type=Path, help="a UTF-8 file, or chats as .jsonl; default: Python's own docs")
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="a Hugging Face name or a folder")
    add("--out", type=Path, default=Path("runs/lm"), help="for checkpoints, weights and the plot")
    add("--mode", choices=MODES, default="3-byte", help="the state per trained parameter")
    add("--lora", type=count, metavar="RANK", help="freeze the model, and train adapters")
    add(
        "--layerwise", action="store_true", help="step each layer in the backward pass: less memory"
    )
    add("--compare", action="store_true", help="also train with Optax, in fp32 and in bf16")
    common.add_compute_flag(parser)
    add("--steps", type=count, default=200)
    add("--batch", type=count, default=jax.device_count(), help="rows over all devices")
    add("--micro-batches", type=count, default=1, help="parts of a batch, which take turns")
    add("--length", type=count, help=f"tokens in a row; default: {LENGTH}, or the longest chat's")
    add("--learning-rate", type=common.positive_float, help=f"{RATE}, or {LORA_RATE} for --lora")
    add("--warmup-steps", type=count, help="steps in which the rate rises from near 0")
    add("--decay-steps", type=count, help="the step at which a cosine decay brings the rate to 0")
    add("--max-norm", type=common.positive_float, help="clips the gradients' norm to this")
    add("--held-out-rows", type=count, default=16)
    add("--evaluate-every", type=count, default=20, help="steps between held-out losses")
    add("--save-every", type=count, default=40, help="steps between checkpoints")
    add("--seed", type=common.seed, default=0)
    return parser


def check_flags(args: argparse.Namespace) -> None:
    common.check_batch(args.batch)
    if (rows := args.batch // jax.device_count()) % args.micro_batches:
        raise SystemExit(
            f"--micro-batches must divide each device's {rows} rows. Change it or --batch."
        )
    if args.layerwise and args.lora:
        raise SystemExit("Leave out --layerwise: with --lora there are few gradients to save.")
    if args.decay_steps and args.decay_steps < max(args.steps, (args.warmup_steps or 0) + 1):
        raise SystemExit("--decay-steps must be at least --steps, and more than --warmup-steps.")


def read_inputs(args: argparse.Namespace, is_marked: bool = True) -> tuple[Source, Text]:
    """Checks all that can be checked without the weights, and fills in the flags' defaults."""
    check_flags(args)
    args.learning_rate = args.learning_rate or (LORA_RATE if args.lora else RATE)
    is_chats = args.text and args.text.suffix.lower() in (".jsonl", ".ndjson", ".json")
    plain_text, source = "" if is_chats else common.read_text(args.text), Source(args.model)
    longest = source.config.longest_row
    if args.length and args.length > longest:
        raise SystemExit(f"--length must be at most {longest} for this model.")
    if is_chats:
        text = lm_text.from_chats(args.text, source.tokenizer, args.length, longest)
    else:
        length = args.length or min(LENGTH, longest)
        text = lm_text.from_plain_text(plain_text, source.tokenizer, length, is_marked)
    args.length = text.length
    return source, text


def settings_of(args: argparse.Namespace, source: Source, text: Text) -> dict[str, Any]:
    """What must not change when a run is resumed. None stands for off, and for not recorded."""
    fixed = ["mode", "lora", "batch", "length", "learning_rate", "held_out_rows", "seed"]
    fixed += ["warmup_steps", "decay_steps", "max_norm"]
    settings = {name: getattr(args, name) for name in fixed} | dataclasses.asdict(source.config)
    del settings["longest_row"]  # It changes no step.
    return settings | {
        "layerwise": args.layerwise or None,
        "text hash": text.hash(args.held_out_rows),
    }


def main(argv: list[str] | None = None) -> None:
    args, mesh = argument_parser().parse_args(argv), Mesh(jax.devices(), ("data",))
    # A run from before optax_lamb 0.2.0 goes on with the rows that it has held out and learned.
    saved = resuming.saved_settings(args.out)
    is_marked = saved is None or "rows have BOS and EOS" in saved
    source, text = read_inputs(args, is_marked)
    settings = settings_of(args, source, text) | {"rows have BOS and EOS": is_marked or None}
    resuming.check_folder(args.out, settings, checkpoints := args.out / "checkpoints" / args.mode)
    runs = plan_runs(args, source.config)
    sizes = [fitting.size_of(stepper.shapes()[0]) for stepper in runs.values()]
    # A checkpoint is deleted only once the next one is written.
    resuming.require_room(
        args.out, sum(sizes) + max(sizes) + fitting.size_of(runs[args.mode].abstract)
    )
    steps = {name: fitting.compile_and_check(name, x, args, mesh) for name, x in runs.items()}
    resuming.claim_folder(args.out, settings | {"model hash": source.open_weights()}, checkpoints)

    curves = {}
    for name, stepper in runs.items():
        model, curves[name] = train(args, source, text, name, stepper, steps[name], mesh)
        if stepper.has_masters:
            export(args, source, text, model)
        del model  # Makes room for the next.
    plot(curves, args.out / ("comparison.png" if args.compare else "training.png"))


if __name__ == "__main__":
    main()
