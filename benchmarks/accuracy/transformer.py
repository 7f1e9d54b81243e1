"""Trains the transformer example with any optimizer, in each precision mode, over several seeds.

It takes the example's flags too, but for those of the plot.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_lamb
import train_transformer
from benchmarks import workloads

LEARNING_RATES = {"lamb": 0.002, "adamw": 0.0003, "muon": 0.001, "lion": 0.0001}

# The dtype of the parameters, and the optimizer's options. Bytes are of state per parameter.
MODES: dict[str, tuple[Any, dict[str, Any]]] = {
    "12-byte": (jnp.bfloat16, {}),
    "fp16": (jnp.float16, {}),
    "10-byte": (jnp.bfloat16, {"master_weights": "split"}),
    "5-byte": (jnp.bfloat16, {"master_weights": "split8", "moment_dtype": jnp.bfloat16}),
    "4-byte": (jnp.bfloat16, {"master_weights": "stochastic", "moment_dtype": jnp.bfloat16}),
    "3-byte": (jnp.bfloat16, {"master_weights": "split8", "moment_dtype": "packed2"}),
    "2-byte": (jnp.bfloat16, {"master_weights": "stochastic", "moment_dtype": "packed2"}),
    "no-master": (jnp.bfloat16, {"master_weights": None}),
    "fp32": (jnp.float32, {}),
    "optax-fp32": (jnp.float32, {}),
    "optax-bf16": (jnp.bfloat16, {}),
}
# Muon and Lion come from Optax, and get the same modes from `with_master_weights`. They keep one
# moment, so bfloat16 makes it as small as the packed pair of LAMB and AdamW. In float32, their
# state is 4 bytes smaller than the mode's name says.
WRAPPED_MODES: dict[str, dict[str, Any]] = {
    **{mode: {} for mode in ("12-byte", "fp16", "fp32")},
    "10-byte": {"storage": "split"},
    "3-byte": {"storage": "split8", "moment_dtype": jnp.bfloat16},
    "2-byte": {"storage": "stochastic", "moment_dtype": jnp.bfloat16},
    "no-master": {"storage": None},
}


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
    decay = {"weight_decay": 0.01, "mask": train_transformer.DECAYED}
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


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=(2, 3))
def scaled_step(graph: Any, tx: Any, params: Any, state: Any, batch: jax.Array) -> tuple[Any, Any]:
    """The example's step, with loss scaling."""

    def scaled_loss(params: Any) -> jax.Array:
        return optax_lamb.loss_scale(state) * train_transformer.loss_of(graph, params, batch)

    updates, new_state = tx.update(jax.grad(scaled_loss)(params), state, params)
    return optax.apply_updates(params, updates), new_state


def train(mode: str, optimizer: str, example_flags: list[str]) -> dict[int, float]:
    """Returns the held-out loss by step."""
    default_flags = ["--learning-rate", str(LEARNING_RATES[optimizer])]
    args = train_transformer.parse_arguments([*default_flags, *example_flags])
    tx = make_optimizer(mode, args.steps, args.learning_rate, optimizer)
    step = scaled_step if mode == "fp16" else train_transformer.step
    return train_transformer.train(mode, tx, MODES[mode][0], args, step)


def main(argv: list[str] | None = None) -> None:
    parser = workloads.argument_parser(__doc__)
    parser.allow_abbrev = False  # Or the example's --seed would be taken for --seeds.
    parser.add_argument("--seeds", type=workloads.count, default=3)
    parser.add_argument("--optimizer", choices=LEARNING_RATES, default="lamb")
    parser.add_argument("--mode", "--only", nargs="+", choices=MODES, help="default: all")
    args, example_flags = parser.parse_known_args(argv)
    example = train_transformer.parse_arguments(example_flags)
    offered = modes_of(args.optimizer)
    if unknown := set(args.mode or ()) - set(offered):
        parser.error(
            f"--optimizer {args.optimizer} has no --mode {min(unknown)}. Choose from {offered}."
        )
    modes = args.mode or [mode for mode in offered if "fp32" not in mode]

    def ends(mode: str) -> np.ndarray:
        seeds = (["--seed", str(example.seed + i)] for i in range(args.seeds))
        return np.array(
            [train(mode, args.optimizer, example_flags + x)[example.steps] for x in seeds]
        )

    losses = {mode: ends(mode) for mode in dict.fromkeys(["optax-fp32", *modes])}
    rows = []
    for mode, loss in losses.items():
        excess = 100 * (loss / losses["optax-fp32"] - 1)
        rows.append(
            {
                "mode": mode,
                "held-out loss": f"{loss.mean():.4f} ({loss.min():.4f} to {loss.max():.4f})",
                "% over fp32": f"{excess.mean():+.2f} ({excess.min():+.2f} to {excess.max():+.2f})",
            }
        )
    workloads.print_table(
        f"Mean and range over {args.seeds} seeds, {example.compute} compute", rows
    )
    workloads.save(args.json, rows)


if __name__ == "__main__":
    main()
