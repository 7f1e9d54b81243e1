"""Trains the transformer example in each precision mode over several seeds."""

import numpy as np

import train_transformer
from benchmarks import workloads
from support import common


def main(argv: list[str] | None = None) -> None:
    parser = workloads.argument_parser(__doc__)
    parser.add_argument("--seeds", type=common.positive_int, default=3)
    parser.add_argument("--steps", type=common.positive_int, default=train_transformer.STEPS)
    parser.add_argument("--optimizer", choices=train_transformer.LEARNING_RATES, default="lamb")
    parser.add_argument("--only", nargs="+", choices=train_transformer.MODES)
    common.add_compute_flag(parser)
    args = parser.parse_args(argv)
    offered = train_transformer.modes_of(args.optimizer)
    if unknown := set(args.only or ()) - set(offered):
        parser.error(f"--optimizer {args.optimizer} has no mode {unknown}. Choose from {offered}.")
    modes = args.only or [mode for mode in offered if "fp32" not in mode]
    text, seeds = common.read_text(None), range(args.seeds)

    def end(mode: str, seed: int) -> float:
        options = args.steps, seed, None, args.optimizer, args.compute
        return train_transformer.train(text, mode, *options)[args.steps]

    losses = {mode: np.array([end(mode, s) for s in seeds]) for mode in ("optax-fp32", *modes)}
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
    workloads.print_table(f"Mean and range over {args.seeds} seeds, {args.compute} compute", rows)
    workloads.save(args.json, rows)


if __name__ == "__main__":
    main()
