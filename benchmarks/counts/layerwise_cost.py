"""What `layerwise` costs beside the standard step, compiled for an H100 with no such device.

The peak memory is a count from the compiled program. The seconds are those of tracing and compiling
on this machine.
"""

import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from benchmarks import workloads
from benchmarks.counts import compiled
from benchmarks.decoder import LLAMA_8B, STACKINGS, Run
from support import fitting


class ManyLeaves(NamedTuple):
    """A scanned model whose layer has many small matrices."""

    matrices: int

    def shapes(self) -> Any:
        matrices = jax.ShapeDtypeStruct((8, 64, 64), jnp.bfloat16)
        layers = {f"matrix_{i}": matrices for i in range(self.matrices)}
        return {"embed": jax.ShapeDtypeStruct((64, 64), jnp.bfloat16), "layers": layers}

    def loss(self, params: Any, tokens: jax.Array) -> jax.Array:
        def layer(x: jax.Array, matrices: Any) -> tuple[jax.Array, None]:
            for matrix in matrices.values():
                x += jnp.tanh(x @ matrix)
            return x, None

        return jax.lax.scan(jax.checkpoint(layer), params["embed"][tokens], params["layers"])[
            0
        ].sum()


MODELS: dict[str, Any] = {x: LLAMA_8B._replace(stacking=x) for x in STACKINGS}
MODELS |= {f"{x}-leaves": ManyLeaves(x) for x in (100, 300)}


def cost(run: Run) -> tuple[float, float]:
    """The peak in GB, and the seconds."""
    arguments = run.arguments()
    jax.clear_caches()
    start = time.process_time()
    program = compiled.compile_with_host_memory(run.trace(arguments))
    return fitting.peak_of(program) / 1e9, time.process_time() - start


def main(argv: list[str] | None = None) -> None:
    parser = workloads.argument_parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--max-norm", type=float)
    parser.add_argument("--offload", choices=["state", "all"])
    args = parser.parse_args(argv)
    rows = []
    for name in args.models:
        run = Run(MODELS[name], max_norm=args.max_norm, offload=args.offload)
        standard, ours = cost(run._replace(is_layerwise=False, offload=None)), cost(run)
        peaks = {"model": name, "standard GB": standard[0], "layerwise GB": ours[0]}
        rows.append(peaks | {"standard s": standard[1], "ratio of times": ours[1] / standard[1]})
    workloads.print_table("Llama-3-8B with 3-byte AdamW, at 4,096 tokens", rows)
    workloads.save(args.json, rows)


if __name__ == "__main__":
    main()
