"""Trains a Flax Linen convnet in fp16 on scikit-learn's digits, with loss scaling, and in fp32."""

import argparse
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import optax_lamb

BATCH = 64
OVERFLOWING_SCALE = 2.0**24


class ConvNet(nn.Module):
    dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for features in (16, 32):
            x = nn.relu(nn.Conv(features, (3, 3), dtype=self.dtype)(x))
        return nn.Dense(10, dtype=self.dtype)(x.reshape(len(x), -1)).astype(jnp.float32)


@functools.partial(jax.jit, donate_argnums=0)
def step(state: TrainState, images: jax.Array, labels: jax.Array) -> TrainState:
    def scaled_loss(params: Any) -> jax.Array:
        logits = state.apply_fn({"params": params}, images)
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
        return loss * optax_lamb.loss_scale(state.opt_state)

    return state.apply_gradients(grads=jax.grad(scaled_loss)(state.params))


def train(
    dtype: Any, compute: Any, initial_scale: float, steps: int, seed: int
) -> tuple[float, Any]:
    """Returns the test accuracy in percent, and the optimizer's last state."""
    pixels, digits = load_digits(return_X_y=True)
    images, test_images, labels, test_labels = train_test_split(
        pixels.reshape(-1, 8, 8, 1) / 16, digits, test_size=0.3, stratify=digits, random_state=0
    )
    sgd = optax_lamb.momentum_sgd(optax.cosine_decay_schedule(0.05, steps), weight_decay=1e-4)
    model = ConvNet(compute)
    state = TrainState.create(
        apply_fn=model.apply,
        params=optax.tree.cast(model.init(jax.random.key(seed), images[:1])["params"], dtype),
        tx=optax_lamb.with_loss_scaling(sgd, initial_scale=initial_scale),
    )
    rng = np.random.default_rng(seed)
    for _ in trange(steps, desc=jnp.dtype(dtype).name):
        batch = rng.choice(len(images), BATCH, replace=False)
        state = jax.block_until_ready(step(state, images[batch], labels[batch]))
    logits = state.apply_fn({"params": state.params}, test_images)
    return 100 * float(np.mean(logits.argmax(-1) == test_labels)), state.opt_state


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--compute",
        choices=["float16", "bfloat16", "float32"],
        default="float16",
        help="of the fp16 run; default: float16, which is what needs the loss scale",
    )
    args = parser.parse_args(argv)
    if args.steps < 1 or not 0 <= args.seed < 2**32:
        parser.error("--steps must be above 0, and --seed from 0 to 2**32 - 1.")
    runs = (jnp.float16, args.compute, OVERFLOWING_SCALE), (jnp.float32, jnp.float32, 1.0)
    for dtype, compute, scale in runs:
        accuracy, state = train(dtype, compute, scale, args.steps, args.seed)
        print(
            f"{jnp.dtype(dtype).name}: test accuracy {accuracy:.2f}%, loss scale {scale:.0f} -> "
            f"{state.scale:.0f}, {state.total_skipped} steps skipped"
        )


if __name__ == "__main__":
    main()
