"""Continues the masked-language-model training of BERT in bf16, on all visible devices.

Run the same command again to resume after an interruption.
"""

import argparse
import dataclasses
import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from matplotlib.ticker import MaxNLocator
from tqdm import trange

import optax_lamb
from support import bert, common, resuming
from support.masked_text import Batch, MaskedText

DECAYED = optax_lamb.exclude_by_name("bias", "norm")
PLOTTED = ("query", "key", "value", "out", "up", "down")


def layer_axes(params: dict[str, Any]) -> dict[str, int | None]:
    return {name: 0 if name == "layers" else None for name in params}


def make_optimizer(args: argparse.Namespace, lamb: Any = None) -> optax.GradientTransformation:
    lamb = lamb or functools.partial(optax_lamb.lamb, layer_axes=layer_axes)
    warmup = max(1, args.steps // 10)
    rise = optax.linear_schedule(args.learning_rate / warmup, args.learning_rate, warmup)
    fall = optax.linear_schedule(args.learning_rate, 0, args.steps - warmup)
    return optax.chain(
        optax_lamb.rescale_and_clip(max_norm=1.0),
        lamb(optax.join_schedules([rise, fall], [warmup]), weight_decay=0.01, mask=DECAYED),
    )


def loss_of(graph: Any, params: Any, batch: Batch) -> jax.Array:
    logits = nnx.merge(graph, params)(batch.tokens, batch.places)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels).mean()


def train_step(graph: Any, tx: Any, params: Any, state: Any, batches: Batch) -> tuple[Any, ...]:
    """Accumulates float32 gradients over the first axis of `batches`, and takes one step."""

    def accumulate(total: Any, batch: Batch) -> tuple[Any, jax.Array]:
        loss, grads = jax.value_and_grad(loss_of, argnums=1)(graph, params, batch)
        return optax.tree.add(total, grads), loss

    total, losses = jax.lax.scan(accumulate, optax.tree.zeros_like(params, jnp.float32), batches)
    updates, state = tx.update(optax.tree.scale(1 / len(losses), total), state, params)
    return optax.apply_updates(params, updates), state, losses.mean()


@functools.partial(jax.jit, static_argnums=0)
def held_out_loss(graph: Any, params: Any, batch: Batch) -> jax.Array:
    def of_sequence(sequence: Batch) -> jax.Array:
        return loss_of(graph, params, jax.tree.map(lambda x: x[None], sequence))

    return jax.lax.map(of_sequence, batch, batch_size=16).mean()


def plot(history: dict[str, np.ndarray], path: Path) -> None:
    figure, (left, right) = common.new_plot(2)
    steps = len(history["loss"])
    left.plot(range(1, steps + 1), history["loss"], label="training batch")
    left.plot([0, steps], history["held_out"], "o", label="held out")
    left.set(xlabel="step", ylabel="masked-language-model loss")
    for name, ratios in zip(PLOTTED, history["ratios"].mean(axis=0), strict=True):
        right.plot(ratios, "o-", label=name)
    right.set(xlabel="layer", ylabel="trust ratio of the kernel, mean over steps")
    for axes in (left, right):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend(ncols=2)
    common.save_plot(figure, path)


def train(args: argparse.Namespace, config: bert.Config, weights: Any, text: MaskedText) -> Any:
    """Trains from the last checkpoint, if there is one. Returns float32 weights and a history."""
    mesh, tx = Mesh(jax.devices(), ("data",)), make_optimizer(args)
    graph, held_out = bert.abstract(config, args.compute)[0], text.held_out(args.held_out_rows)
    params = jax.device_put(optax.tree.cast(weights, jnp.bfloat16), common.shardings(weights, mesh))
    layout = common.shardings((params, jax.eval_shape(tx.init, params), np.zeros(())), mesh)
    state = jax.jit(tx.init, out_shardings=layout[1])(params)
    params, state = optax_lamb.set_master_params(state, params, weights)
    step = jax.jit(
        functools.partial(train_step, graph, tx),
        in_shardings=(*layout[:2], NamedSharding(mesh, PartitionSpec(None, "data"))),
        out_shardings=layout,
        donate_argnums=(0, 1),
    )
    ratios_of = jax.jit(optax_lamb.trust_ratios)
    history = {
        "loss": np.zeros(args.steps),
        "ratios": np.zeros((args.steps, len(PLOTTED), config.num_hidden_layers)),
        "held_out": np.zeros(2),
    }

    with resuming.Checkpoints(args.out / "checkpoints") as checkpoints:
        if start := checkpoints.steps_done:
            params, state, history = checkpoints.restore((params, state, history))
        else:
            history["held_out"][0] = held_out_loss(graph, params, held_out)
        for i in (bar := trange(start, args.steps, initial=start, total=args.steps)):
            batches = text.batch(args.seed, i, (args.accumulate, args.batch))
            params, state, history["loss"][i] = step(params, state, batches)
            if not np.isfinite(history["loss"][i]):
                checkpoints.stop_for_divergence(i + 1)
            ratios = ratios_of(state, params)["layers"]
            history["ratios"][i] = [ratios[name]["kernel"] for name in PLOTTED]
            bar.set_postfix(loss=f"{history['loss'][i]:.3f}")
            if (i + 1) % args.save_every == 0 or i + 1 == args.steps:
                checkpoints.save(i + 1, (params, state, history))
    history["held_out"][1] = held_out_loss(graph, params, held_out)
    return optax_lamb.master_params(state, params), history


def argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add, count = parser.add_argument, common.positive_int
    add("--text", type=Path, help="a UTF-8 file; default: Python's own docs")
    add("--model", default="google-bert/bert-base-uncased", help="a Hugging Face name or a folder")
    add("--out", type=Path, default=Path("runs/bert"), help="for checkpoints, weights and the plot")
    common.add_compute_flag(parser)
    add("--steps", type=count, default=100)
    add("--batch", type=count, default=4 * jax.device_count(), help="sequences over all devices")
    add("--accumulate", type=count, default=2, help="batches in one step")
    add("--length", type=count, default=64, help="tokens in a sequence")
    add("--learning-rate", type=common.positive_float, default=1e-3)
    add("--held-out-rows", type=count, default=128)
    add("--save-every", type=count, default=25, help="steps between checkpoints")
    add("--seed", type=common.seed, default=0)
    return parser


def main(argv: list[str] | None = None) -> None:
    args = argument_parser().parse_args(argv)
    common.check_batch(args.batch)
    raw_text = common.read_text(args.text)
    source = bert.Source(args.model)
    config, weights = source.config, source.load()
    if not 3 <= args.length <= config.max_position_embeddings:
        raise SystemExit(f"--length must be from 3 to {config.max_position_embeddings}.")
    text = MaskedText(raw_text, source.tokenizer, args.length)

    free = ("text", "model", "out", "save_every", "compute")
    settings = {k: v for k, v in vars(args).items() if k not in free} | dataclasses.asdict(config)
    for name, arrays in (("text", [text.training]), ("model", jax.tree.leaves(weights))):
        settings[f"{name} hash"] = common.hash_of(arrays)
    with resuming.locked(args.out):
        resuming.claim_folder(args.out, settings, args.out / "checkpoints")
        # Two checkpoints of 14 bytes for each parameter, and an export of 4.
        resuming.require_room(args.out, 32 * optax.tree.size(weights))

        masters, history = train(args, config, weights, text)
        print("Held-out loss: {:.4f} -> {:.4f}".format(*history["held_out"]))
        source.save(args.out / "model", masters)
        print(f"Saved float32 weights in {args.out / 'model'}")
        plot(history, args.out / "training.png")


if __name__ == "__main__":
    main()
