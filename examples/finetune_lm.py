"""Fine-tunes a pretrained language model of Llama's shape in bf16, on all visible devices.

Run the same command again to resume after an interruption, or with more --steps to go on.
"""

import argparse
import dataclasses
import datetime
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh
from matplotlib.ticker import MaxNLocator
from tqdm import trange

import optax_lamb
from support import chats, common, fitting, lm_text, pinned_pool, resuming
from support.llama import Config, Llama
from support.llama_files import Source
from support.lm_steps import Layerwise, Standard, Stepper, held_out_loss
from support.lm_text import Text
from support.lora import merge_adapters

# The optimizer's options, named for the bytes of state per trained parameter.
MODES: dict[str, dict[str, Any]] = {
    "12-byte": {},
    "5-byte": {"master_weights": "split8", "moment_dtype": jnp.bfloat16},
    "3-byte": {"master_weights": "split8", "moment_dtype": "packed2"},
    "2-byte": {"master_weights": "stochastic", "moment_dtype": "packed2"},
    "0-byte": {"master_weights": "stochastic"},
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


def optimizer(mode: str, learning_rate: Any, seed: int) -> optax.GradientTransformation:
    """A weight decay or another optimizer goes here."""
    if mode == "0-byte":  # Adafactor keeps only one number for each row and column of a matrix.
        adafactor = optax.adafactor(learning_rate, multiply_by_parameter_scale=False)
        storage = MODES[mode]["master_weights"]
        return optax_lamb.with_master_weights(adafactor, storage=storage, key=seed)
    return optax_lamb.adamw(learning_rate, weight_decay=0.0, **MODES[mode], key=seed)


def plan_runs(args: argparse.Namespace, config: Config) -> dict[str, Stepper]:
    """Ours, and with --compare, Optax's two."""
    rate = schedule(args) if args.warmup_steps or args.decay_steps else args.learning_rate
    ours = optimizer(args.mode, rate, args.seed)
    options = nnx.LoRAParam if args.lora else nnx.Param, args.micro_batches, args.max_norm
    kind = Layerwise if args.layerwise or args.offload else Standard
    runs: dict[str, Stepper] = {
        args.mode: kind(
            abstract_model(args, config, jnp.bfloat16), ours, *options, offload=args.offload
        )
    }
    if args.compare:
        for name, dtype in (("optax-fp32", jnp.float32), ("optax-bf16", jnp.bfloat16)):
            model, tx = abstract_model(args, config, dtype), optax.adamw(rate, weight_decay=0.0)
            runs[name] = Standard(model, tx, *options, has_masters=False)
    return runs


def load_model(
    args: argparse.Namespace, source: Source, dtype: Any, mesh: Mesh, on_host: bool = False
) -> Llama:
    """Puts the weights on the devices one at a time. Only the adapters are drawn at random."""

    def draw() -> Llama:
        return Llama(source.config, args.lora, dtype, nnx.Rngs(args.seed), args.compute)

    graph, shapes = nnx.split(nnx.eval_shape(draw))
    adapters, base = nnx.split_state(shapes, nnx.LoRAParam, ...)
    for key, variable in nnx.to_flat_state(base):
        place = common.shardings(variable.get_value(), mesh, on_host)
        variable.set_value(jax.device_put(source.read(key, dtype), place).block_until_ready())
    if args.lora:
        layout = common.shardings(adapters, mesh)
        adapters = jax.jit(lambda: nnx.state(draw(), nnx.LoRAParam), out_shardings=layout)()
    return nnx.merge(graph, adapters, base)


def start(
    args: argparse.Namespace, source: Source, stepper: Stepper, mesh: Mesh, is_new: bool = True
) -> tuple[Any, Any]:
    """The changing and the frozen tree, on the devices. A resumed run needs only their layout."""
    dtype = jax.tree.leaves(stepper.abstract)[0].dtype
    changing, frozen = stepper.init(load_model(args, source, dtype, mesh, stepper.offload == "all"))
    changing = jax.device_put(changing, stepper.layout(mesh)[0])
    if is_new and stepper.has_masters and not args.lora:
        start_masters(source, stepper, changing, MODES[args.mode].get("master_weights", "float32"))
    return changing, frozen


def start_masters(source: Source, stepper: Stepper, changing: Any, storage: str) -> None:
    """Where a checkpoint has more bits than bf16, they start the masters.

    The devices may have little room beside the state, so the weights pass through in small chunks.
    """
    residuals = stepper.residuals(changing)
    masters = optax_lamb.with_master_weights(optax.identity(), storage=storage, dither=False)

    def fits_bfloat16(part: np.ndarray) -> bool:
        return part.dtype == jnp.bfloat16 or bool((part == part.astype(jnp.bfloat16)).all())

    def split(chunk: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        params = jnp.zeros(chunk.shape, jnp.bfloat16)
        params, state = optax_lamb.set_master_params(masters.init(params), params, chunk)
        return np.array(params), np.array(state.residual)

    for key, variable in stepper.weights(changing).items():
        if key not in residuals:  # This mode keeps no masters.
            continue
        if all(fits_bfloat16(part) for _, part in source.parts(key)):
            continue
        params, rest = (np.empty(x.shape, x.dtype) for x in (variable, residuals[key]))
        for index, part in source.parts(key):
            chunks = np.array_split(part.ravel(), -(-part.size // fitting.CHUNK))
            params[index], rest[index] = (
                np.concatenate(x).reshape(part.shape) for x in zip(*map(split, chunks), strict=True)
            )
        common.replace_value(variable, params)
        common.replace_value(residuals[key], rest)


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
    with resuming.Checkpoints(args.out / "checkpoints" / name, stepper.shapes) as checkpoints:
        if (first := checkpoints.steps_done) > args.steps:
            raise SystemExit(f"--out {args.out} has done {first} steps. Give as many --steps.")
        changing, frozen = start(args, source, stepper, mesh, is_new=not first)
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
            for quantity, value in {"loss": loss, "gradient": norm, "held-out loss": last}.items():
                if not np.isfinite(value):
                    checkpoints.stop_for_divergence(done, quantity)
            metrics.add(done, **found)
            bar.set_postfix(loss=f"{loss:.3f}", held_out=f"{last:.4f}")
            if is_saved:
                checkpoints.save(done, (changing, curve[: done + 1]))
    print(f"{name}: held-out loss {curve[0]:.4f} -> {curve[-1]:.4f}")
    evaluated = {done: float(x) for done, x in enumerate(curve) if np.isfinite(x)}
    return stepper.model(changing, frozen), evaluated


def export(args: argparse.Namespace, source: Source, text: Text, model: Llama) -> None:
    model = merge_adapters(model, args.seed) if args.lora else model
    weights = {key: x.get_value() for key, x in nnx.to_flat_state(nnx.state(model))}
    source.export(args.out / "model", weights, jnp.bfloat16, text.stop_token)
    loss = held_out_loss(model, text.held_out(args.held_out_rows))
    print(f"Saved bf16 weights with a held-out loss of {loss:.4f} in {args.out / 'model'}")


def plot(curves: dict[str, dict[int, float]], path: Path) -> None:
    figure, axes = common.new_plot()
    for (name, curve), style in zip(curves.items(), ("-", "--", "-."), strict=False):
        label = f"optax_lamb, bf16, {name} state"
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
    add(
        "--offload",
        choices=["state", "all"],
        help="keep the optimizer's state, or the weights too, in host memory; implies --layerwise",
    )
    add("--compare", action="store_true", help="also train with Optax, in fp32 and in bf16")
    common.add_compute_flag(parser)
    add("--steps", type=count, default=200)
    add("--batch", type=count, default=jax.device_count(), help="sequences over all devices")
    add("--micro-batches", type=count, default=1, help="pieces of a batch, which take turns")
    add(
        "--length",
        type=count,
        help=f"tokens in a sequence; default: {LENGTH}, or the longest chat's",
    )
    add("--learning-rate", type=common.positive_float, help=f"{RATE}, or {LORA_RATE} for --lora")
    add("--warmup-steps", type=count, help="steps in which the learning rate rises from near 0")
    add("--decay-steps", type=count, help="the step at which a cosine decay reaches 0")
    add("--max-norm", type=common.positive_float, help="clips the gradients' norm to this")
    add("--held-out-rows", type=count, default=16)
    add("--evaluate-every", type=count, default=20, help="steps between held-out losses")
    add("--save-every", type=count, default=40, help="steps between checkpoints")
    add("--seed", type=common.seed, default=0)
    return parser


def check_flags(args: argparse.Namespace) -> None:
    common.check_batch(args.batch)
    if (sequences := args.batch // jax.device_count()) % args.micro_batches:
        raise SystemExit(
            f"--micro-batches must divide each device's {sequences} sequences. "
            "Change it or --batch."
        )
    if args.lora and (args.layerwise or args.offload):
        flag = "--offload" if args.offload else "--layerwise"
        raise SystemExit(f"Leave out {flag}: with --lora there are few gradients to save.")
    if args.decay_steps and args.decay_steps < max(args.steps, (args.warmup_steps or 0) + 1):
        raise SystemExit("--decay-steps must be at least --steps, and more than --warmup-steps.")


class Reading(NamedTuple):
    """How the text becomes tokens. A run that is resumed reads it as it did at its start."""

    is_marked: bool  # Whether a plain text gets BOS and EOS. Before optax_lamb 0.2.0 it did not.
    follows_add_bos_token: bool  # Before 0.3.0, that setting of the tokenizer was ignored.
    date: datetime.date  # For the chat templates that insert today's date.

    @classmethod
    def of(cls, out: Path | None) -> "Reading":
        """For the run in this folder, or for a new one."""
        if out is None or (saved := resuming.saved_settings(out)) is None:
            return cls(True, True, datetime.date.today())
        if "date" in saved:
            return cls(True, True, datetime.date.fromisoformat(saved["date"]))
        written = datetime.date.fromtimestamp((out / "settings.json").stat().st_mtime)
        return cls(bool(saved.get("rows have BOS and EOS")), False, written)

    def settings(self) -> dict[str, Any]:
        """What the run's folder records of this. None stands for not recorded."""
        date = self.date.isoformat() if self.follows_add_bos_token else None
        return {"rows have BOS and EOS": self.is_marked or None, "date": date}


def read_inputs(args: argparse.Namespace, reading: Reading | None = None) -> tuple[Source, Text]:
    """Checks all that can be checked without the weights, and fills in the flags' defaults."""
    reading = reading or Reading.of(None)
    check_flags(args)
    args.layerwise |= bool(args.offload)
    args.learning_rate = args.learning_rate or (LORA_RATE if args.lora else RATE)
    is_chats = args.text and args.text.suffix.lower() in (".jsonl", ".ndjson", ".json")
    plain_text, source = "" if is_chats else common.read_text(args.text), Source(args.model)
    if reading.follows_add_bos_token:
        source.add_bos_if_configured()
    longest = source.config.longest_sequence
    if args.length and args.length > longest:
        raise SystemExit(f"--length must be at most {longest} for this model.")
    if is_chats:
        text = chats.read(args.text, source.tokenizer, args.length, longest, reading.date)
    else:
        length = args.length or min(LENGTH, longest)
        text = lm_text.from_plain_text(plain_text, source.tokenizer, length, reading.is_marked)
    args.length = text.length
    return source, text


def settings_of(args: argparse.Namespace, source: Source, text: Text) -> dict[str, Any]:
    """What must not change when a run is resumed. None stands for off, and for not recorded."""
    fixed = ["mode", "lora", "batch", "length", "learning_rate", "held_out_rows", "seed"]
    fixed += ["warmup_steps", "decay_steps", "max_norm"]
    settings = {name: getattr(args, name) for name in fixed} | dataclasses.asdict(source.config)
    del settings["longest_sequence"]  # It changes no step.
    return settings | {
        "layerwise": args.layerwise or None,
        "text hash": text.hash(args.held_out_rows),
    }


def run(args: argparse.Namespace, source: Source, text: Text, settings: dict[str, Any]) -> None:
    mesh = Mesh(jax.devices(), ("data",))
    resuming.check_folder(args.out, settings, checkpoints := args.out / "checkpoints" / args.mode)
    runs = plan_runs(args, source.config)
    resuming.require_room(args.out, fitting.disk_needed(list(runs.values())))
    held_out = text.held_out(args.held_out_rows)
    steps = {
        name: fitting.compile_and_check(name, x, args, mesh, held_out) for name, x in runs.items()
    }
    resuming.claim_folder(args.out, settings | {"model hash": source.open_weights()}, checkpoints)

    curves = {}
    for name, stepper in runs.items():
        model, curves[name] = train(args, source, text, name, stepper, steps[name], mesh)
        if stepper.has_masters:
            export(args, source, text, model)
        del model  # Makes room for the next.
    plot(curves, args.out / ("comparison.png" if args.compare else "training.png"))


def main(argv: list[str] | None = None) -> None:
    args = argument_parser().parse_args(argv)
    source, text = read_inputs(args, reading := Reading.of(args.out))
    with resuming.locked(args.out):
        run(args, source, text, settings_of(args, source, text) | reading.settings())


if __name__ == "__main__":
    try:
        main()
    except pinned_pool.NotSetUp as fault:
        fault.start_again()
