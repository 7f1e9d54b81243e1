"""Trains a bf16 Flax NNX transformer with `layerwise`, which keeps no tree of gradients.

The model predicts the next character in lines of Python's documentation. It has stacked layers,
dropout and padded sequences. To use your own model, copy this file and change `make_trainer`.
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


class Ends(nnx.Module):
    """All that is not a layer: the embeddings, and the head."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.characters = nnx.Embed(CHARACTERS, WIDTH, rngs=rngs, **BF16)
        self.positions = nnx.Embed(LENGTH, WIDTH, rngs=rngs, **BF16)
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs, **BF16)

    def embed(self, lines: jax.Array) -> jax.Array:
        return self.characters(lines[:, :-1]) + self.positions(jnp.arange(LENGTH))

    def score(self, x: jax.Array, lines: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The summed loss, the number of right guesses, and the number of real characters."""
        logits, labels = self.characters.attend(self.norm(x)), lines[:, 1:]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        is_real, is_right = labels != PADDING, logits.argmax(-1) == labels
        return losses.sum(where=is_real), (is_right & is_real).sum(), is_real.sum()


def make_trainer(ends: Ends, blocks: Block, steps: int) -> tuple[Any, Any]:
    """Turns the model into the three functions. Returns the trainer and its parameters."""
    # The layers' state includes dropout's keys, which `layerwise` renews at each step.
    (ends_graph, shared), (block_graph, layers) = nnx.split(ends), nnx.split(blocks)

    def first(shared: nnx.State, lines: jax.Array) -> jax.Array:
        return nnx.merge(ends_graph, shared).embed(lines)

    def layer(weights: nnx.State, x: jax.Array, lines: jax.Array) -> tuple[jax.Array, None]:
        return nnx.merge(block_graph, weights)(x), None  # A layer has no aux to report.

    def last(shared: nnx.State, x: jax.Array, lines: jax.Array) -> tuple[Any, Any]:
        total, right, real = nnx.merge(ends_graph, shared).score(x, lines)
        # With a total and its weight, each real character counts the same in any micro-batch.
        return (total, real), {"right": right, "real": real}

    learning_rate = optax.cosine_decay_schedule(5e-3, steps)
    tx = optax_lamb.adamw(learning_rate, master_weights="split8", moment_dtype="packed2")
    trainer = optax_lamb.layerwise(tx, first, layer, last, micro_batches=2, has_aux=True)
    return trainer, (shared, layers)


@nnx.jit
def evaluate(ends: Ends, blocks: Block, lines: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The loss and the accuracy, by the model's own forward pass."""
    through_layers = nnx.scan(lambda x, block: block(x), out_axes=nnx.Carry)
    total, right, real = ends.score(through_layers(ends.embed(lines), blocks), lines)
    return total / real, right / real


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

    ends = Ends(nnx.Rngs(0))
    blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(jax.random.key(1), LAYERS))
    trainer, params = make_trainer(ends, blocks, steps)
    state, step = trainer.init(params), jax.jit(trainer.step, donate_argnums=(0, 1))
    for done in range(1, steps + 1):
        params, state, report = step(params, state, rng.choice(lines, BATCH))
        if done == 1 or done % 50 == 0:
            accuracy = report.last_aux["right"].sum() / report.last_aux["real"].sum()
            print(f"step {done}: loss {report.loss:.3f}, accuracy {accuracy:.1%}")

    nnx.update(ends, params[0])
    nnx.update(blocks, params[1])
    blocks.eval()  # Turns dropout off.
    loss, accuracy = evaluate(ends, blocks, jnp.asarray(held_out))
    print(f"held out: loss {loss:.3f}, accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
