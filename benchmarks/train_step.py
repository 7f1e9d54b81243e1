"""Times the transformer example's whole step: forward, backward, clipping and the optimizer.

It imports the example, so run it with PYTHONPATH=examples.
"""

import jax
import numpy as np

import timing
import train_transformer
import workloads

VOCABULARY = 100


def main(argv: list[str] | None = None) -> None:
    parser = workloads.argument_parser(__doc__)
    parser.add_argument("--width", type=int, default=train_transformer.WIDTH)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args(argv)
    shape = train_transformer.BATCH, train_transformer.CONTEXT + 1
    batch = jax.device_put(np.random.default_rng(0).integers(VOCABULARY, size=shape))
    runners = {}
    for mode in ("optax-fp32", "fp32", "bf16"):
        _, step, *carry = train_transformer.prepare(mode, VOCABULARY, 1000, 0, args.width)
        runners[mode] = timing.jax_runner(step, tuple(carry), batch)
    rows = timing.rows_of(runners, timing.interleave(runners, args.rounds))
    workloads.print_table(f"Whole train step, width {args.width}", rows)
    workloads.save(args.json, rows)


if __name__ == "__main__":
    main()
