"""Trains a small character-level Flax NNX transformer with bf16 parameters and LAMB."""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from matplotlib.figure import Figure
from tqdm import trange

import optax_lamb

WIDTH, LAYERS, HEADS, CONTEXT, BATCH = 64, 2, 2, 48, 32
DECAYED = optax_lamb.exclude_by_name("^bias$", "^scale$")


class Block(nnx.Module):
    def __init__(self, width: int, **options: Any) -> None:
        self.attention_norm = nnx.LayerNorm(width, **options)
        self.attention = nnx.MultiHeadAttention(
            HEADS, width, decode=False, keep_rngs=False, **options
        )
        self.mlp_norm = nnx.LayerNorm(width, **options)
        self.up = nnx.Linear(width, 4 * width, **options)
        self.down = nnx.Linear(4 * width, width, **options)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attention(self.attention_norm(x), mask=jnp.tri(x.shape[1], dtype=bool))
        return x + self.down(nnx.relu(self.up(self.mlp_norm(x))))


class Transformer(nnx.Module):
    """Stores its parameters in `dtype`, and does its matrix products in `compute`."""

    def __init__(self, alphabet: int, width: int, dtype: Any, compute: Any, seed: int) -> None:
        options: dict[str, Any] = {"dtype": compute, "rngs": nnx.Rngs(seed)}
        self.characters = nnx.Embed(alphabet, width, **options)
        self.positions = nnx.Embed(CONTEXT, width, **options)
        self.blocks = nnx.Sequential(*(Block(width, **options) for _ in range(LAYERS)))
        self.final_norm = nnx.LayerNorm(width, **options)
        self.head = nnx.Linear(width, alphabet, **options)
        # Drawn in float32 and then cast, so that one seed starts every run at the same point.
        nnx.update(self, optax.tree.cast(nnx.state(self), dtype))

    def __call__(self, tokens: jax.Array) -> jax.Array:
        # The table is widened before the lookup, or its gradient would be summed in bf16.
        x = self.characters.embedding[...].astype(jnp.float32)[tokens]
        x = (x + self.positions.embedding[: tokens.shape[1]]).astype(self.head.dtype)
        return self.head(self.final_norm(self.blocks(x))).astype(jnp.float32)


def loss_of(graph: Any, params: Any, batch: jax.Array) -> jax.Array:
    logits = nnx.merge(graph, params)(batch[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=(2, 3))
def step(graph: Any, tx: Any, params: Any, state: Any, batch: jax.Array) -> tuple[Any, Any]:
    grads = jax.grad(loss_of, argnums=1)(graph, params, batch)
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def read_sequences(path: Path | None) -> tuple[int, np.ndarray, np.ndarray]:
    """The size of the text's alphabet, the sequences to train on, and those that are held out."""
    try:
        text = path.read_text(encoding="utf-8-sig") if path else "\n".join(topics.values())
    except (OSError, UnicodeDecodeError) as error:
        raise SystemExit(f"Cannot read --text {path}: {error}. Give a UTF-8 file.") from None
    if "\0" in text:
        raise SystemExit(f"--text {path} has NUL characters, as UTF-16 does. Save it as UTF-8.")
    if (count := len(text) // (CONTEXT + 1)) < 10:
        raise SystemExit(
            f"--text {path} is too short. Give {10 * (CONTEXT + 1)} characters or more."
        )
    alphabet, tokens = np.unique([ord(character) for character in text], return_inverse=True)
    sequences = np.resize(tokens, (count, CONTEXT + 1))
    training, held_out = np.delete(sequences, np.s_[9::10], axis=0), sequences[9::10]
    return len(alphabet), training, held_out[:: 1 + len(held_out) // 512]


def train(
    name: str, tx: Any, dtype: Any, args: Any, step: Callable[..., Any] = step
) -> dict[int, float]:
    """Returns the held-out loss, in nats per character, by step."""
    alphabet, training, held_out = read_sequences(args.text)
    graph, params = nnx.split(Transformer(alphabet, WIDTH, dtype, args.compute, args.seed))
    state, evaluate = jax.jit(tx.init)(params), jax.jit(functools.partial(loss_of, graph))
    rng, curve = np.random.default_rng(args.seed), {0: float(evaluate(params, held_out))}
    for done in (bar := trange(1, args.steps + 1, desc=name)):
        params, state = jax.block_until_ready(
            step(graph, tx, params, state, rng.choice(training, BATCH))
        )
        if done % 50 == 0 or done == args.steps:
            curve[done] = float(evaluate(params, held_out))
            bar.set_postfix(held_out=f"{curve[done]:.3f}")
    print(f"{name}: held-out loss {curve[0]:.4f} -> {curve[args.steps]:.4f}")
    return curve


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    # A CPU is faster in float32, and a GPU below compute capability 8 has no bf16 products.
    major = getattr(jax.devices()[0], "compute_capability", "").partition(".")[0]
    is_fast_in_bf16 = jax.default_backend() != "cpu" and major not in ("5", "6", "7")
    parser = argparse.ArgumentParser(description=__doc__)
    add, compute = parser.add_argument, "bfloat16" if is_fast_in_bf16 else "float32"
    add("--text", type=Path, help="a UTF-8 file; default: Python's own docs")
    add("--compute", choices=["bfloat16", "float32"], default=compute, help="of matrix products")
    add("--steps", type=int, default=1000)
    add("--seed", type=int, default=0)
    add("--learning-rate", type=float, default=0.002, help="at its peak")
    add("--compare", action="store_true", help="also train with optax.lamb, and plot")
    add("--out", type=Path, default=Path("runs"), help="the folder for the plot")
    args = parser.parse_args(argv)
    if args.steps < 1 or not 0 < args.learning_rate < np.inf or not 0 <= args.seed < 2**32:
        parser.error("--steps and --learning-rate must be above 0, and --seed from 0 to 2**32 - 1.")
    if args.compare and any(path.is_file() for path in (args.out, *args.out.parents)):
        parser.error(f"--out {args.out} must be a folder.")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    schedule = optax.warmup_cosine_decay_schedule(
        0, args.learning_rate, args.steps // 10, args.steps
    )
    clip = optax_lamb.rescale_and_clip(max_norm=1.0)
    tx = optax.chain(clip, optax_lamb.lamb(schedule, weight_decay=0.01, mask=DECAYED))
    curves = {"optax_lamb.lamb, bf16": train("bf16", tx, jnp.bfloat16, args)}
    if not args.compare:
        return

    args.out.mkdir(parents=True, exist_ok=True)
    tx = optax.chain(clip, optax.lamb(schedule, weight_decay=0.01, mask=DECAYED))
    curves["optax.lamb, fp32"] = train("optax-fp32", tx, jnp.float32, args)
    curves["optax.lamb, bf16"] = train("optax-bf16", tx, jnp.bfloat16, args)
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="held-out loss (nats per character)")
    for (name, curve), style in zip(curves.items(), ("-", "--", "-."), strict=True):
        steps, losses = zip(*list(curve.items())[1:], strict=True)
        axes.plot(steps, losses, style, label=f"{name}: {losses[-1]:.3f}")
    axes.legend()
    figure.savefig(args.out / "comparison.png", dpi=110)
    print(f"Saved {args.out / 'comparison.png'}")


if __name__ == "__main__":
    main()
