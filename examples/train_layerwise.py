"""Trains a bf16 Flax NNX transformer with `layerwise`, which keeps no tree of gradients.

The model predicts the next character in lines of Python's documentation. It has dropout and
padded sequences. To use your own model, copy this file and change `Transformer` and `score`.
"""

import argparse
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import optax_lamb

CHARACTERS, PADDING, LENGTH = 128, 0, 64
WIDTH, LAYERS, BATCH, DROPOUT = 64, 3, 32, 0.1
BF16: dict[str, Any] = {"param_dtype": jnp.bfloat16, "dtype": jnp.float32}  # Computes in float32.


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs, **BF16)
        self.attention = nnx.MultiHeadAttention(4, WIDTH, decode=False, rngs=rngs, **BF16)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs, **BF16)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs, **BF16)
        self.dropout = nnx.Dropout(DROPOUT, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        y, causal_mask = self.norm(x), nnx.make_causal_mask(x[..., 0])
        return x + self.dropout(
            self.attention(y, mask=causal_mask) + self.down(nnx.relu(self.up(y)))
        )


class Transformer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.characters = nnx.Embed(CHARACTERS, WIDTH, rngs=rngs, **BF16)
        self.positions = nnx.Embed(LENGTH, WIDTH, rngs=rngs, **BF16)
        self.blocks = nnx.List([Block(rngs) for _ in range(LAYERS)])
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs, **BF16)

    def __call__(self, characters: jax.Array) -> jax.Array:
        x = self.characters(characters) + self.positions(jnp.arange(LENGTH))
        for block in self.blocks:
            x = block(x)
        return self.characters.attend(self.norm(x))


def score(model: Transformer, lines: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The mean loss of the real characters, and the number of right guesses."""
    logits, labels = model(lines[:, :-1]), lines[:, 1:]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    is_real = labels != PADDING
    return losses.mean(where=is_real), (logits.argmax(-1) == labels).sum(where=is_real)


def real_characters(lines: Any) -> Any:
    return (lines[:, 1:] != PADDING).sum()


def make_trainer(model: Transformer, steps: int) -> Any:
    graph, learning_rate = nnx.graphdef(model), optax.cosine_decay_schedule(5e-3, steps)
    return optax_lamb.layerwise(
        optax_lamb.adamw(learning_rate, master_weights="split8", moment_dtype="packed2"),
        lambda params, lines: score(nnx.merge(graph, params), lines),
        has_aux=True,
        micro_batches=2,
        weight_fn=real_characters,  # Each character then counts the same in any micro-batch.
    )


def padded_lines() -> np.ndarray:
    """Each distinct line, as ASCII codes after a newline, cut or padded to one length."""
    lines = sorted({line.strip() for text in topics.values() for line in text.splitlines()} - {""})
    codes = [f"\n{line}".encode("ascii", "replace") for line in lines]
    return np.array(codes, f"S{LENGTH + 1}")[:, None].view(np.uint8).astype(np.int32)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    if (steps := parser.parse_args(argv).steps) < 1:
        parser.error("--steps must be at least 1.")
    rng = np.random.default_rng(0)
    held_out, lines = np.split(rng.permutation(padded_lines()), [256])

    model = Transformer(nnx.Rngs(0))
    # The state includes dropout's keys, which `layerwise` renews at each step.
    trainer, params = make_trainer(model, steps), nnx.state(model)
    print(trainer.describe(params, lines[:BATCH]))
    state, step = trainer.init(params, lines[:BATCH]), jax.jit(trainer.step, donate_argnums=(0, 1))
    for done in range(1, steps + 1):
        params, state, report = step(params, state, batch := rng.choice(lines, BATCH))
        if done == 1 or done % 50 == 0:
            accuracy = report.aux.sum() / real_characters(batch)
            print(f"step {done}: loss {report.loss:.3f}, accuracy {accuracy:.1%}")

    nnx.update(model, params)
    model.eval()  # Turns dropout off.
    loss, right = nnx.jit(score)(model, jnp.asarray(held_out))
    accuracy = right / real_characters(held_out)
    print(f"held out: loss {loss:.3f}, accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
