"""Times `update` plus `optax.apply_updates`, looped within a program, on the device that JAX finds.

The row `no-op` passes LAMB's arrays through the same loop. It shows what is left of dispatch.
"""

import functools
import math
import os
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Leaves PyTorch some of a GPU.

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import workloads
from benchmarks.speed import pytorch, stopwatch
from benchmarks.speed.stopwatch import Runner

SUITES = {
    "first": "optax.lamb lamb-12byte lamb-3byte optax.adamw adamw-12byte adamw-3byte "
    "torch.adamw torch.adamw-masters",
    "peers": "torch.adamw torch.adamw-masters optax.adamw adamw adamw-12byte",
    "core": "optax.lamb optax.adamw optax.adamw-wrapped lamb lamb-12byte lamb-fp16 parts optax.sgd "
    "sgd no-op",
    "storages": "optax.lamb lamb lamb-12byte lamb-10byte lamb-5byte lamb-4byte "
    "lamb-3byte lamb-2byte no-op",
    "adamw": "optax.adamw adamw adamw-12byte adamw-10byte adamw-5byte adamw-4byte "
    "adamw-3byte adamw-2byte no-op",
    "options": "optax.lamb lamb-options lamb-clipped lamb-fp16-scaled "
    "optax.sgd-bf16 sgd-bf16 sgd-split sgd-split8 sgd-2byte no-op",
}
COPIED = 2**27  # Float32 elements, more than any cache holds.


class Weights:
    """Random values on the host, from which each turn's arrays are cut."""

    def __init__(self, shapes: workloads.Shapes) -> None:
        self.shapes, largest = shapes, max(map(math.prod, shapes.values()))
        values = 0.02 * np.random.default_rng(0).standard_normal(largest + 1, np.float32)
        self._values_in = functools.cache(values.astype)  # A cast takes longer than a GPU's turn.

    def cut(self, dtype: Any, start: int) -> dict[str, np.ndarray]:
        values = self._values_in(np.dtype(dtype))[start:]
        return {name: values[: math.prod(x)].reshape(x) for name, x in self.shapes.items()}


def optax_runner(weights: Weights, contender: workloads.Contender, step: Any, steps: int) -> Runner:
    def make() -> tuple[Any, Any, Any]:
        params, grads = (jax.tree.map(jnp.array, weights.cut(contender.dtype, i)) for i in (0, 1))
        return params, contender.optimizer.init(params), grads

    shapes = workloads.abstract_inputs(weights.shapes, contender)
    return stopwatch.jax_runner(step, shapes, make, steps)


def copy_runner() -> Runner:
    def make() -> tuple[jax.Array, jax.Array]:
        return jnp.zeros(COPIED, jnp.float32), jnp.ones(COPIED, jnp.float32)

    return stopwatch.jax_runner(lambda _, x: (-x,), jax.eval_shape(make), make, steps=8)


def steps_for(size: int) -> int:
    """A CPU pays for fresh scratch memory on each call. A loop would hide that cost from users."""
    return 1 if jax.default_backend() == "cpu" and size > 2**22 else 32


def measure(tree: str, names: list[str], rounds: int, steps: int | None) -> dict[str, Any]:
    shapes, contenders = workloads.TREES[tree](), workloads.contenders(tree)
    weights, size = Weights(shapes), sum(map(math.prod, shapes.values()))
    steps, runners = steps or steps_for(size), {}
    for name in names:
        if name == "no-op":
            runners[name] = optax_runner(weights, contenders["lamb"], lambda *x: x[:2], steps)
        elif name in pytorch.LEAST_BYTES:
            if reason := pytorch.why_absent():
                print(f"{name} is left out: {reason}.")
            else:
                runners[name] = pytorch.runner(name, weights.cut, steps)
        else:
            step = workloads.stepper(contenders[name].optimizer)
            runners[name] = optax_runner(weights, contenders[name], step, steps)
    if not runners:
        raise SystemExit("No contender is left to time.")
    seconds = stopwatch.interleave(runners | {"copy": copy_runner()}, rounds)
    bandwidth = 8 * COPIED / seconds["copy"][1]

    least = {name: x.least_bytes for name, x in contenders.items()} | {"no-op": 0}
    least |= pytorch.LEAST_BYTES
    rows = stopwatch.rows_of(runners, seconds)
    for row in rows:
        row["floor ms"] = 1e3 * least[row["contender"]] * size / bandwidth
        row["% of bandwidth"] = 100 * row["floor ms"] / row["median ms"]
    device = jax.devices()[0].device_kind
    workloads.print_table(
        f"{tree}: {len(shapes)} leaves, {size / 1e6:.1f} M parameters, {steps} step(s) per call; "
        f"{device}, jax {jax.__version__}, copy {bandwidth / 1e9:.0f} GB/s",
        rows,
    )
    return {"tree": tree, "device": device, "bytes_per_second": bandwidth, "rows": rows}


def main(argv: list[str] | None = None) -> None:
    parser = workloads.argument_parser(__doc__)
    # Not "small": compiling Optax's step for its 2,000 leaves takes over ten minutes.
    trees = ["bert", "resnet", "decoder", "adapters", "stacked"]
    parser.add_argument("--trees", nargs="+", choices=workloads.TREES, default=trees)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument(
        "--only",
        nargs="+",
        choices=[*workloads.contenders("bert"), *pytorch.LEAST_BYTES, "no-op"],
        help="time these in place of the suites; the first is the baseline",
    )
    parser.add_argument("--rounds", type=workloads.count, default=5, help="of three samples each")
    parser.add_argument("--steps", type=workloads.count, help="in each call of a program")
    args = parser.parse_args(argv)
    suites = [args.only] if args.only else [SUITES[suite].split() for suite in args.suites]
    results = [
        measure(tree, names, args.rounds, args.steps) for tree in args.trees for names in suites
    ]
    workloads.save(args.json, results)


if __name__ == "__main__":
    main()
