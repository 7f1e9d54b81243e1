"""Times the transformer example's whole step: forward, backward, clipping and the optimizer."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import train_transformer
from benchmarks import workloads
from benchmarks.accuracy import transformer
from benchmarks.speed import stopwatch
from support.common import default_compute

VOCABULARY = 100


def main(argv: list[str] | None = None) -> None:
    parser = workloads.argument_parser(__doc__)
    parser.add_argument("--width", type=int, default=train_transformer.WIDTH)
    parser.add_argument("--rounds", type=workloads.count, default=5, help="of three samples each")
    parser.add_argument("--steps", type=workloads.count, default=4, help="per call")
    args = parser.parse_args(argv)
    shape = train_transformer.BATCH, train_transformer.CONTEXT + 1
    batch = np.random.default_rng(0).integers(VOCABULARY, size=shape, dtype=np.int32)
    runners = {}
    for mode in ("optax-fp32", "fp32", "12-byte"):
        dtype, tx = transformer.MODES[mode][0], transformer.make_optimizer(mode, 1000)
        model = train_transformer.Transformer(VOCABULARY, args.width, dtype, default_compute(), 0)
        graph, params = nnx.split(model)
        step = functools.partial(train_transformer.step, graph, tx)
        on_host = jax.device_get((params, tx.init(params), batch))
        make = functools.partial(jax.tree.map, jnp.array, on_host)
        runners[mode] = stopwatch.jax_runner(step, on_host, make, args.steps)
    rows = stopwatch.rows_of(runners, stopwatch.interleave(runners, args.rounds))
    workloads.print_table(f"Whole train step, width {args.width}", rows)
    workloads.save(args.json, rows)


if __name__ == "__main__":
    main()
