"""Fine-tunes a pretrained language model of Llama's shape in bf16, on all visible devices.

Run the same command again to resume after an interruption, or with more --steps to go on.
"""

import argparse
import dataclasses
import functools
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from matplotlib.ticker import EngFormatter, MaxNLocator
from tqdm import trange

import common
import optax_lamb
import resuming
from llama import Config, Llama
from llama_files import Key, Source

# The options of `optax_lamb.adamw`, named for the bytes of state per trained parameter.
MODES: dict[str, dict[str, Any]] = {
    "12-byte": {},
    "5-byte": {"master_weights": "split8", "moment_dtype": jnp.bfloat16},
    "3-byte": {"master_weights": "split8", "moment_dtype": "packed2"},
    "2-byte": {"master_weights": "stochastic", "moment_dtype": "packed2"},
}
RATE, LORA_RATE = 1e-5, 2e-4


class Run(NamedTuple):
    name: str
    tx: optax.GradientTransformation
    dtype: Any = jnp.bfloat16  # Of the parameters.
    has_masters: bool = True


class Text(NamedTuple):
    """Rows of tokens. All but the last of a row are inputs, and all but the first are labels."""

    training: np.ndarray
    held_out: np.ndarray

    def batch(self, seed: int, step: int, rows: int) -> np.ndarray:
        """It depends on its arguments alone, so a resumed run sees what an unbroken one would."""
        return np.random.default_rng([seed, step]).choice(self.training, rows)


def plan_runs(args: argparse.Namespace) -> list[Run]:
    """Ours, and with --compare, Optax's two. A schedule, a decay or clipping goes here."""
    options = {"learning_rate": args.learning_rate, "weight_decay": 0.0}
    ours = Run(args.mode, optax_lamb.adamw(**options, **MODES[args.mode], key=args.seed))
    fp32 = Run("optax-fp32", optax.adamw(**options), jnp.float32, has_masters=False)
    bf16 = Run("optax-bf16", optax.adamw(**options), has_masters=False)
    return [ours, fp32, bf16] if args.compare else [ours]


def trained_kind(args: argparse.Namespace) -> Any:
    """The optimizer is given only variables of this kind, so a frozen base has no state."""
    return nnx.LoRAParam if args.lora else nnx.Param


def loss_of(model: Llama, rows: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(rows[:, :-1]), rows[:, 1:]).mean()


@jax.jit
def held_out_loss(model: Llama, rows: jax.Array) -> jax.Array:
    return jax.lax.map(lambda row: loss_of(model, row[None]), rows, batch_size=4).mean()


def train_step(graph: Any, changing: Any, frozen: Any, rows: jax.Array) -> tuple[Any, jax.Array]:
    model, optimizer = nnx.merge(graph, changing, frozen)
    loss, grads = nnx.value_and_grad(loss_of, argnums=nnx.DiffState(0, optimizer.wrt))(model, rows)
    optimizer.update(model, grads)
    return nnx.state((model, optimizer), nnx.Any(optimizer.wrt, nnx.OptState)), loss


def print_sizes(args: argparse.Namespace, config: Config, run: Run, mesh: Mesh) -> None:
    """Works from shapes alone, so it needs neither memory nor the weights."""
    model = nnx.eval_shape(lambda: Llama(config, args.lora, run.dtype, nnx.Rngs(0)))
    trained = nnx.state(model, trained_kind(args))
    counts = (sum(x.size for x in jax.tree.leaves(tree)) for tree in (trained, model))
    print("{} trains {:,} of {:,} parameters.".format(run.name, *counts))
    state, in_bytes = jax.eval_shape(run.tx.init, trained), EngFormatter("B", places=1)
    for name, tree in (("Parameters", model), ("Gradients", trained), ("Optimizer state", state)):
        leaves = jax.tree.leaves(tree)
        pairs = zip(leaves, common.shardings(leaves, mesh), strict=True)
        total = sum(x.size * x.dtype.itemsize for x in leaves)
        each = sum(np.prod(split.shard_shape(x.shape)) * x.dtype.itemsize for x, split in pairs)
        print(f"  {name}: {in_bytes(total)}, with {in_bytes(each)} on each device")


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


def keep_stored_bits(model: Llama, optimizer: nnx.Optimizer, source: Source) -> None:
    """Where a checkpoint has more bits than bf16, they start the masters."""
    params = nnx.state(model, nnx.Param)

    def finer_weight(key: Key, _: Any) -> np.ndarray | None:
        weight = source.read(key)
        is_finer = weight.dtype != jnp.bfloat16 and (weight != weight.astype(jnp.bfloat16)).any()
        return weight if is_finer else None

    params, optimizer.opt_state = optax_lamb.set_master_params(
        optimizer.opt_state, params, nnx.map_state(finer_weight, params)
    )
    nnx.update(model, params)


def start(
    args: argparse.Namespace, source: Source, run: Run, mesh: Mesh
) -> tuple[Any, Any, Any, Any]:
    """Returns the jitted step, and the graph, changing state and frozen state of a new run.

    `nnx.merge` makes `(model, optimizer)` of the last three.
    """
    model, kind = load_model(args, source, run.dtype, mesh), trained_kind(args)
    optimizer = nnx.Optimizer(model, run.tx, wrt=kind)
    if run.has_masters and not args.lora:
        keep_stored_bits(model, optimizer, source)
    graph, state = nnx.split((model, optimizer))
    changing, frozen = nnx.split_state(state, nnx.Any(kind, nnx.OptState), ...)
    layout, by_row = common.shardings(changing, mesh), NamedSharding(mesh, PartitionSpec("data"))
    step = jax.jit(
        functools.partial(train_step, graph),
        in_shardings=(layout, None, by_row),
        out_shardings=(layout, None),
        donate_argnums=0,
    )
    return step, graph, jax.device_put(changing, layout), frozen


def train(
    args: argparse.Namespace, source: Source, text: Text, run: Run, mesh: Mesh
) -> tuple[Llama, dict[int, float]]:
    """Trains from the last checkpoint, if there is one. Returns the held-out loss by step too."""
    with resuming.Checkpoints(args.out / "checkpoints" / run.name) as checkpoints:
        if (first := checkpoints.steps_done) > args.steps:
            raise SystemExit(f"--out {args.out} has done {first} steps. Give as many --steps.")
        step, graph, changing, frozen = start(args, source, run, mesh)

        def model() -> Llama:
            return nnx.merge(graph, changing, frozen)[0]

        curve = np.full(args.steps + 1, np.nan)  # NaN where it was not evaluated.
        if first:
            changing, curve[: first + 1] = checkpoints.restore((changing, curve[: first + 1]))
        else:
            curve[0] = held_out_loss(model(), text.held_out)
        last = curve[np.isfinite(curve)][-1]
        bar = trange(first + 1, args.steps + 1, initial=first, total=args.steps, desc=run.name)
        for done in bar:
            changing, loss = step(changing, frozen, text.batch(args.seed, done, args.batch))
            is_saved = done % args.save_every == 0 or done == args.steps
            if done % args.evaluate_every == 0 or is_saved:
                last = curve[done] = held_out_loss(model(), text.held_out)
            if not np.isfinite(loss + last):
                raise SystemExit(f"The loss is not finite at step {done}. Lower --learning-rate.")
            bar.set_postfix(loss=f"{loss:.3f}", held_out=f"{last:.4f}")
            if is_saved:
                checkpoints.save(done, (changing, curve[: done + 1]))
    print(f"{run.name}: held-out loss {curve[0]:.4f} -> {curve[-1]:.4f}")
    return model(), {done: float(x) for done, x in enumerate(curve) if np.isfinite(x)}


def merge_adapters(model: Llama, seed: int) -> Llama:
    """Adds each adapter to its kernel, and returns a model without adapters.

    Part of an adapter's product is under half a gap between bf16 values, and rounding to nearest
    would drop it. So it is added as an optimizer's step, rounded without bias.
    """
    add = optax_lamb.with_master_weights(optax.identity(), storage="stochastic", key=seed)

    @functools.partial(jax.jit, static_argnums=0)
    def merged(name: str, kernel: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        params = {name: kernel}  # Its name gives each kernel its own random bits.
        product = jnp.matmul(a, b, preferred_element_type=jnp.float32)
        updates, _ = add.update({name: product}, add.init(params), params)
        return optax.apply_updates(params, updates)[name]

    base: Any = nnx.state(nnx.clone(model), nnx.Not(nnx.LoRAParam))
    for name, layer in nnx.iter_children(model.layers):
        if isinstance(layer, nnx.LoRALinear):
            arrays = layer.kernel[...], layer.lora.lora_a[...], layer.lora.lora_b[...]
            base["layers"][name]["kernel"].set_value(merged(name, *arrays))
    plain = nnx.eval_shape(
        lambda: Llama(model.config, None, jnp.bfloat16, nnx.Rngs(0), model.compute)
    )
    return nnx.merge(nnx.graphdef(plain), base)


def export(args: argparse.Namespace, source: Source, text: Text, model: Llama) -> None:
    model = merge_adapters(model, args.seed) if args.lora else model
    source.export(args.out / "model", {k: x[...] for k, x in nnx.to_flat_state(nnx.state(model))})
    loss = held_out_loss(model, text.held_out)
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
    add("--text", type=Path, help="a UTF-8 file; default: Python's own docs")
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="a Hugging Face name or a folder")
    add("--out", type=Path, default=Path("runs/lm"), help="for checkpoints, weights and the plot")
    add("--mode", choices=MODES, default="3-byte", help="the state per trained parameter")
    add("--lora", type=count, metavar="RANK", help="freeze the model, and train adapters")
    add("--compare", action="store_true", help="also train with Optax, in fp32 and in bf16")
    common.add_compute_flag(parser)
    add("--steps", type=count, default=200)
    add("--batch", type=count, default=jax.device_count(), help="rows over all devices")
    add("--length", type=count, default=128, help="tokens in a row")
    add("--learning-rate", type=common.positive_float, help=f"{RATE}, or {LORA_RATE} for --lora")
    add("--held-out-rows", type=count, default=16)
    add("--evaluate-every", type=count, default=20, help="steps between held-out losses")
    add("--save-every", type=count, default=40, help="steps between checkpoints")
    add("--seed", type=common.seed, default=0)
    return parser


def read_inputs(args: argparse.Namespace) -> tuple[Source, Text]:
    """Checks all that can be checked without the weights."""
    common.check_batch(args.batch)
    args.learning_rate = args.learning_rate or (LORA_RATE if args.lora else RATE)
    raw_text, source = common.read_text(args.text), Source(args.model)
    if args.length > source.config.longest_row:
        raise SystemExit(f"--length must be at most {source.config.longest_row} for this model.")
    tokens = common.tokenize(raw_text, source.tokenizer)
    training, held_out = common.split_rows(tokens, args.length + 1, "tokens")
    return source, Text(training, common.spread_rows(held_out, args.held_out_rows))


def main(argv: list[str] | None = None) -> None:
    args = argument_parser().parse_args(argv)
    (source, text), mesh = read_inputs(args), Mesh(jax.devices(), ("data",))
    fixed = ("mode", "lora", "batch", "length", "learning_rate", "held_out_rows", "seed")
    settings = {name: getattr(args, name) for name in fixed} | dataclasses.asdict(source.config)
    settings["text hash"] = common.hash_of(text)
    resuming.check_folder(args.out, settings)
    ours, *others = runs = plan_runs(args)
    for run in runs:
        print_sizes(args, source.config, run, mesh)
    resuming.claim_folder(args.out, settings | {"model hash": source.open_weights()})

    model, curve = train(args, source, text, ours, mesh)
    export(args, source, text, model)
    del model  # Makes room for the next.
    curves = {ours.name: curve} | {x.name: train(args, source, text, x, mesh)[1] for x in others}
    plot(curves, args.out / ("comparison.png" if args.compare else "training.png"))


if __name__ == "__main__":
    main()
