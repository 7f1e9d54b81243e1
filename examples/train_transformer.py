"""Trains a small character-level Flax NNX transformer with bf16 parameters."""

import argparse
import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from tqdm import trange

import optax_lamb
from support import common

WIDTH, LAYERS, HEADS, CONTEXT, BATCH = 64, 2, 2, 48, 32
STEPS, LEARNING_RATES = 1000, {"lamb": 0.002, "adamw": 0.0003, "muon": 0.001, "lion": 0.0001}

# The dtype of the parameters, and the optimizer's options. Bytes are of state per parameter.
MODES: dict[str, tuple[Any, dict[str, Any]]] = {
    "bf16": (jnp.bfloat16, {}),
    "fp16": (jnp.float16, {}),
    "split": (jnp.bfloat16, {"master_weights": "split"}),
    "5-byte": (jnp.bfloat16, {"master_weights": "split8", "moment_dtype": jnp.bfloat16}),
    "split-packed": (jnp.bfloat16, {"master_weights": "split", "moment_dtype": "packed2"}),
    "4-byte": (jnp.bfloat16, {"master_weights": "stochastic", "moment_dtype": jnp.bfloat16}),
    "3-byte": (jnp.bfloat16, {"master_weights": "split8", "moment_dtype": "packed2"}),
    "2-byte": (jnp.bfloat16, {"master_weights": "stochastic", "moment_dtype": "packed2"}),
    "no-master": (jnp.bfloat16, {"master_weights": None}),
    "fp32": (jnp.float32, {}),
    "optax-fp32": (jnp.float32, {}),
    "optax-bf16": (jnp.bfloat16, {}),
}
# Muon and Lion come from Optax, and get the same modes from `with_master_weights`. They keep one
# moment, so bfloat16 makes it as small as the packed pair of LAMB and AdamW.
WRAPPED_MODES: dict[str, dict[str, Any]] = {
    **{mode: {} for mode in ("bf16", "fp16", "fp32")},
    "split": {"storage": "split"},
    "3-byte": {"storage": "split8", "moment_dtype": jnp.bfloat16},
    "2-byte": {"storage": "stochastic", "moment_dtype": jnp.bfloat16},
    "no-master": {"storage": None},
}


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
    """Stores its parameters in `dtype`. It computes in `compute`, by default the device's."""

    def __init__(
        self, vocabulary: int, width: int, dtype: Any, seed: int, compute: Any = None
    ) -> None:
        self.compute = compute or common.default_compute()
        options: dict[str, Any] = {"dtype": self.compute, "rngs": nnx.Rngs(seed)}
        self.characters = nnx.Embed(vocabulary, width, **options)
        self.positions = nnx.Embed(CONTEXT, width, **options)
        self.blocks = nnx.Sequential(*(Block(width, **options) for _ in range(LAYERS)))
        self.final_norm = nnx.LayerNorm(width, **options)
        self.head = nnx.Linear(width, vocabulary, **options)
        # Drawn in float32 and then cast, so that one seed starts every mode at the same point.
        nnx.update(self, optax.tree.cast(nnx.state(self), dtype))

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = common.look_up(self.characters.embedding[...], tokens, jnp.float32)
        x += self.positions.embedding[: tokens.shape[1]].astype(jnp.float32)
        return self.head(self.final_norm(self.blocks(x.astype(self.compute)))).astype(jnp.float32)


def schedule(peak: float, steps: int) -> optax.Schedule:
    return optax.warmup_cosine_decay_schedule(0, peak, steps // 10, steps)


def muon_axes(params: Any) -> Any:
    """Which axes of each kernel in the blocks are its inputs and outputs. AdamW takes the rest."""

    def axes(path: Any, leaf: jax.Array) -> optax.contrib.MuonDimensionNumbers | None:
        name = jax.tree_util.keystr(path)
        if "blocks" not in name or "kernel" not in name:
            return None
        inputs = leaf.ndim - 1 if "out" in name else 1  # Attention has an axis for its heads.
        every = tuple(range(leaf.ndim))
        return optax.contrib.MuonDimensionNumbers(every[:inputs], every[inputs:])

    return jax.tree.map_with_path(axes, params)


def modes_of(optimizer: str) -> list[str]:
    is_ours = hasattr(optax_lamb, optimizer)
    return [mode for mode in MODES if is_ours or mode in WRAPPED_MODES or mode.startswith("optax")]


def in_mode(mode: str, optimizer: str, rates: optax.Schedule) -> optax.GradientTransformation:
    decay = {"weight_decay": 0.01, "mask": optax_lamb.exclude_by_name("^bias$", "^scale$")}
    if hasattr(optax_lamb, optimizer) and not mode.startswith("optax"):
        return getattr(optax_lamb, optimizer)(rates, **decay, **MODES[mode][1])
    if optimizer == "muon":  # It decays only its own matrices.
        tx = optax.contrib.muon(rates, weight_decay=0.01, muon_weight_dimension_numbers=muon_axes)
    else:
        tx = getattr(optax, optimizer)(rates, **decay)
    if mode.startswith("optax"):
        return tx
    return optax_lamb.with_master_weights(tx, **WRAPPED_MODES[mode])


def make_optimizer(
    mode: str, steps: int, rate: float | None = None, optimizer: str = "lamb"
) -> optax.GradientTransformation:
    rates = schedule(rate or LEARNING_RATES[optimizer], steps)
    tx = optax.chain(optax_lamb.rescale_and_clip(max_norm=1.0), in_mode(mode, optimizer, rates))
    return optax_lamb.with_loss_scaling(tx) if mode == "fp16" else tx


def loss_of(graph: Any, params: Any, rows: jax.Array, scale: Any = 1.0) -> jax.Array:
    logits = nnx.merge(graph, params)(rows[:, :-1])
    return scale * optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:]).mean()


def prepare(
    mode: str,
    vocabulary: int,
    steps: int,
    seed: int,
    width: int = WIDTH,
    rate: float | None = None,
    optimizer: str = "lamb",
    compute: str | None = None,
) -> tuple[Any, Any, Any, Any]:
    """Returns the model's graph, the jitted step, the parameters and the optimizer's state."""
    graph, params = nnx.split(Transformer(vocabulary, width, MODES[mode][0], seed, compute))
    tx = make_optimizer(mode, steps, rate, optimizer)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Any, state: Any, rows: jax.Array) -> tuple[Any, Any]:
        scale = optax_lamb.loss_scale(state) if mode == "fp16" else 1.0
        grads = jax.grad(loss_of, argnums=1)(graph, params, rows, scale)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return graph, step, params, jax.jit(tx.init)(params)


def rows_of(text: str) -> tuple[int, np.ndarray, np.ndarray]:
    """The size of the text's alphabet, the rows to train on, and those that are held out."""
    alphabet, tokens = np.unique([ord(character) for character in text], return_inverse=True)
    training, held_out = common.split_rows(tokens, CONTEXT + 1, "characters")
    return len(alphabet), training, held_out[:: 1 + len(held_out) // 512]


def train(
    text: str,
    mode: str,
    steps: int = STEPS,
    seed: int = 0,
    rate: float | None = None,
    optimizer: str = "lamb",
    compute: str | None = None,
) -> dict[int, float]:
    """Returns the held-out loss, in nats per character, by step."""
    vocabulary, training, held_out = rows_of(text)
    graph, step, params, state = prepare(
        mode, vocabulary, steps, seed, WIDTH, rate, optimizer, compute
    )
    evaluate = jax.jit(functools.partial(loss_of, graph))

    rng, curve = np.random.default_rng(seed), {0: float(evaluate(params, held_out))}
    for done in (bar := trange(1, steps + 1, desc=mode)):
        params, state = jax.block_until_ready(step(params, state, rng.choice(training, BATCH)))
        if done % 50 == 0 or done == steps:
            curve[done] = float(evaluate(params, held_out))
            bar.set_postfix(held_out=f"{curve[done]:.3f}")
    print(f"{mode}: held-out loss {curve[0]:.4f} -> {curve[steps]:.4f}")
    return curve


def plot(curves: dict[str, dict[int, float]], path: Path, optimizer: str = "lamb") -> None:
    figure, axes = common.new_plot()
    for (mode, curve), style in zip(curves.items(), ("-", "--", "-."), strict=False):
        steps, losses = zip(*list(curve.items())[1:], strict=True)
        library = "optax" if mode.startswith("optax") else "optax_lamb"
        is_wrapped = library == "optax_lamb" and not hasattr(optax_lamb, optimizer)
        source = f"with_master_weights({optimizer})" if is_wrapped else f"{library}.{optimizer}"
        name = f"{source}, {mode.removeprefix('optax-')}"
        axes.plot(steps, losses, style, label=f"{name}: {losses[-1]:.3f}")
    axes.set(xlabel="step", ylabel="held-out loss (nats per character)")
    axes.legend()
    common.save_plot(figure, path)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a UTF-8 file; default: Python's own docs")
    parser.add_argument("--optimizer", choices=LEARNING_RATES, default="lamb")
    parser.add_argument("--mode", choices=MODES, default="bf16")
    common.add_compute_flag(parser)
    parser.add_argument("--steps", type=common.positive_int, default=STEPS)
    parser.add_argument("--seed", type=common.seed, default=0)
    parser.add_argument(
        "--learning-rate",
        type=common.positive_float,
        help=f"at its peak; default: {LEARNING_RATES}",
    )
    parser.add_argument("--compare", action="store_true", help="also train Optax's own, and plot")
    parser.add_argument("--out", type=Path, default=Path("runs"), help="the folder for the plot")
    args = parser.parse_args(argv)
    if args.mode not in (modes := modes_of(args.optimizer)):
        parser.error(
            f"--optimizer {args.optimizer} has no --mode {args.mode}. Choose from {modes}."
        )

    text = common.read_text(args.text)
    settings = args.steps, args.seed, args.learning_rate, args.optimizer, args.compute
    if not args.compare:
        train(text, args.mode, *settings)
        return
    common.make_folder(args.out)
    compared = dict.fromkeys([args.mode, "optax-fp32", "optax-bf16"])
    curves = {mode: train(text, mode, *settings) for mode in compared}
    plot(curves, args.out / "comparison.png", args.optimizer)


if __name__ == "__main__":
    main()
