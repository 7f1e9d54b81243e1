"""The peak memory of the LM example's step, compiled for an H100 with no such device.

These are counts, not measurements. With --time, it times a small model's steps on the device that
is there instead.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import AbstractMesh, AxisType

import finetune_lm
from benchmarks import workloads
from benchmarks.counts import compiled
from benchmarks.speed import stopwatch
from support import fitting
from support.llama import Config, Llama, RopeScaling
from support.lm_steps import Stepper
from support.lm_text import Batch


def shapes(
    words: int, width: int, wide: int, layers: int, heads: int, tied: bool, qwen: bool
) -> Config:
    """Each of these models has 8 heads of keys and values."""
    head = 128 if qwen else width // heads
    return Config(
        words, width, wide, layers, heads, 8, head, 2**15, 1e-6, 1e6, RopeScaling(), tied, (), qwen
    )


MODELS = {
    "Llama-3.2-1B": shapes(128_256, 2048, 8192, 16, 32, tied=True, qwen=False),
    "Llama-3.2-3B": shapes(128_256, 3072, 8192, 28, 24, tied=True, qwen=False),
    "Qwen3-4B": shapes(151_936, 2560, 9728, 36, 32, tied=True, qwen=True),
    "Llama-3-8B": shapes(128_256, 4096, 14336, 32, 32, tied=False, qwen=False),
    "Qwen3-14B": shapes(151_936, 5120, 17408, 40, 40, tied=False, qwen=True),
    "Qwen3-32B": shapes(151_936, 5120, 25600, 64, 64, tied=False, qwen=True),
    "Llama-3-70B": shapes(128_256, 8192, 28672, 80, 64, tied=False, qwen=False),
}
MESH = AbstractMesh((1,), ("data",), (AxisType.Auto,))
WAYS = {  # The example's flags.
    "standard": "",
    "layerwise": "--layerwise",
    "0-byte": "--layerwise --mode 0-byte",
    "offload-state": "--offload state",
    "offload-all": "--offload all",
}
TIMED = {
    "standard": "",
    "layerwise": "--layerwise",
    "standard, clipped": "--max-norm 1",
    "layerwise, clipped": "--max-norm 1 --layerwise",
}


def plan(config: Config, flags: str) -> tuple[Stepper, int]:
    """The stepper, and the sequences in its batch."""
    args = finetune_lm.argument_parser().parse_args([*flags.split(), "--learning-rate", "1e-5"])
    return finetune_lm.plan_runs(args, config)[args.mode], args.batch


def step_on_an_h100(config: Config, flags: str, length: int) -> jax.stages.Compiled:
    stepper, sequences = plan(config, f"{flags} --compute bfloat16")
    traced = stepper.trace(sequences, length, MESH)
    return compiled.compile_with_host_memory(traced)


def time_steps(length: int) -> list[dict[str, Any]]:
    small = dataclasses.replace(MODELS["Llama-3.2-1B"], vocab_size=1024, hidden_size=512)
    small = dataclasses.replace(
        small, intermediate_size=2048, num_attention_heads=8, num_hidden_layers=12
    )
    tokens = np.random.default_rng(0).integers(
        small.vocab_size, size=(2, 1, length), dtype=np.int32
    )
    batch = Batch(tokens[0], tokens[1], np.full((1, length), 1 / length, np.float32))

    def make(stepper: Stepper) -> tuple[Any, ...]:
        model = Llama(small, None, jax.numpy.bfloat16, nnx.Rngs(0), stepper.abstract.compute)
        return *stepper.init(model), jax.device_put(batch)

    def runner(flags: str) -> stopwatch.Runner:
        stepper, _ = plan(small, flags)
        arrays = functools.partial(make, stepper)

        def step(changing: Any, frozen: Any, batch: Batch) -> tuple[Any, Any]:
            return stepper.step(changing, frozen, batch)[0], frozen

        return stopwatch.jax_runner(step, jax.eval_shape(arrays), arrays, 1)

    runners = {name: runner(flags) for name, flags in TIMED.items()}
    return stopwatch.rows_of(runners, stopwatch.interleave(runners, rounds=2))


def main(argv: list[str] | None = None) -> None:
    parser = workloads.argument_parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--flags", default="--batch 1", help="further flags of the example")
    parser.add_argument("--length", type=workloads.count, default=4096)
    parser.add_argument("--time", action="store_true")
    args = parser.parse_args(argv)

    def peaks(model: str, way: str) -> dict[str, Any]:
        flags = f"{args.flags} {WAYS[way]}"
        program = step_on_an_h100(MODELS[model], flags, args.length)
        stepper, _ = plan(MODELS[model], flags)
        memory: Any = program.memory_analysis()
        placed = stepper.placed_shapes(MESH)
        pinned = fitting.pinned_pool_for(placed, memory.host_temp_size_in_bytes)
        pinned = math.ceil(pinned / 2**30) * 2**30 if stepper.offload else 0
        sizes = {
            "device": fitting.peak_of(program),
            "pinned": pinned,
            "host": pinned + fitting.host_memory_for_files(stepper),
            "disk": fitting.disk_needed([stepper]),
        }
        return {"model": model, "way": way} | {name: size / 1e9 for name, size in sizes.items()}

    if args.time:
        rows = time_steps(args.length)
    else:
        rows = [peaks(model, way) for model in args.models for way in args.ways]
    workloads.print_table(f"{'Times' if args.time else 'Peak GB'} at {args.length} tokens", rows)
    workloads.save(args.json, rows)


if __name__ == "__main__":
    main()
