"""Times `update` plus `optax.apply_updates`, jitted and donated, on the device that JAX finds."""

import gc
import importlib.util
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import workloads

# Each suite is timed interleaved. Both at once would need over 20 GB on BERT-base.
SUITES = {
    "core": "optax.lamb optax.adamw lamb lamb-bf16 lamb-fp16 parts optax.sgd sgd timm",
    "options": "optax.lamb lamb-options lamb-clipped lamb-split lamb-4byte lamb-fp16-scaled "
    "optax.sgd-bf16 sgd-bf16 sgd-split sgd-2byte",
}


class Runner(NamedTuple):
    run: Callable[[int], Any]  # Takes that many steps and waits for them.
    least_bytes: int = 0
    compile_s: float | None = None
    scratch_bytes: int | None = None


def random_tree(shapes: workloads.Shapes, dtype: Any, seed: int) -> dict[str, jax.Array]:
    sizes = {name: math.prod(shape) for name, shape in shapes.items()}
    values = np.random.default_rng(seed).standard_normal(max(sizes.values()), np.float32)
    values = (0.02 * values).astype(dtype)
    return {k: jax.device_put(values[: sizes[k]].reshape(s).copy()) for k, s in shapes.items()}


def jax_runner(step: Any, carry: tuple[Any, ...], *inputs: Any, least_bytes: int = 0) -> Runner:
    """Runs `carry = step(*carry, *inputs)`."""
    jax.clear_caches()
    gc.collect()
    gc.freeze()  # Or later contenders would pay for scanning the earlier ones' programs.
    start = time.perf_counter()
    compiled = step.lower(*carry, *inputs).compile()
    compile_s = time.perf_counter() - start

    def run(steps: int) -> None:
        nonlocal carry
        for _ in range(steps):
            carry = compiled(*carry, *inputs)
        jax.block_until_ready(carry)

    return Runner(run, least_bytes, compile_s, compiled.memory_analysis().temp_size_in_bytes)


def timm_runner(shapes: workloads.Shapes) -> Runner:
    import torch
    from timm.optim import Lamb

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    params = [0.02 * torch.randn(shape, device=device) for shape in shapes.values()]
    for param in params:
        param.grad = 0.02 * torch.randn_like(param)
    optimizer = Lamb(params, max_grad_norm=None)

    def run(steps: int) -> None:
        for _ in range(steps):
            optimizer.step()
        params[-1].sum().item()

    return Runner(run, 40)


def interleave(runners: dict[str, Runner], rounds: int) -> dict[str, np.ndarray]:
    """The quartiles of each runner's seconds per step. A sample lasts at least 50 ms."""

    def sample(runner: Runner, steps: int) -> float:
        start = time.perf_counter()
        runner.run(steps)
        return (time.perf_counter() - start) / steps

    steps = {k: math.ceil(0.05 / min(sample(r, 1) for _ in range(3))) for k, r in runners.items()}
    samples = [[sample(r, steps[k]) for k, r in runners.items()] for _ in range(rounds)]
    return dict(zip(runners, np.percentile(samples, [25, 50, 75], axis=0).T, strict=True))


def rows_of(runners: dict[str, Runner], seconds: dict[str, np.ndarray]) -> list[dict[str, Any]]:
    baseline = next(iter(runners))
    return [
        {
            "contender": name,
            "median ms": 1e3 * seconds[name][1],
            "IQR ms": 1e3 * (seconds[name][2] - seconds[name][0]),
            f"x {baseline}": seconds[baseline][1] / seconds[name][1],
            "compile s": runner.compile_s,
            "scratch MB": None if runner.scratch_bytes is None else runner.scratch_bytes / 1e6,
        }
        for name, runner in runners.items()
    ]


def measure(tree: str, names: list[str], rounds: int) -> dict[str, Any]:
    shapes, contenders = workloads.TREES[tree](), workloads.contenders(tree)
    runners, grads = {}, {}
    for name in names:
        if name != "timm":
            optimizer, dtype, least = contenders[name]
            params = random_tree(shapes, dtype, 0)
            if dtype not in grads:
                grads[dtype] = random_tree(shapes, dtype, 1)
            step, carry = workloads.jitted_step(optimizer), (params, optimizer.init(params))
            runners[name] = jax_runner(step, carry, grads[dtype], least_bytes=least)
        elif importlib.util.find_spec("timm"):
            runners[name] = timm_runner(shapes)

    source = random_tree({"x": (2**27,)}, jnp.float32, 2)["x"]
    copy = jax.jit(lambda _, x: (-x,), donate_argnums=0, keep_unused=True)
    seconds = interleave(runners | {"copy": jax_runner(copy, (-source,), source)}, rounds)
    bandwidth = 2 * source.nbytes / seconds["copy"][1]

    size = sum(map(math.prod, shapes.values()))
    rows = rows_of(runners, seconds)
    for row, runner in zip(rows, runners.values(), strict=True):
        row["floor ms"] = 1e3 * runner.least_bytes * size / bandwidth
        row["% of bandwidth"] = 100 * row["floor ms"] / row["median ms"]
    device = jax.devices()[0].device_kind
    title = f"{tree}: {len(shapes)} leaves, {size / 1e6:.1f} M parameters; {device}, "
    workloads.print_table(f"{title}jax {jax.__version__}, copy {bandwidth / 1e9:.0f} GB/s", rows)
    return {"tree": tree, "device": device, "bytes_per_second": bandwidth, "rows": rows}


def main(argv: list[str] | None = None) -> None:
    parser = workloads.argument_parser(__doc__)
    trees = ["bert", "resnet", "stacked", "small"]
    parser.add_argument("--trees", nargs="+", choices=workloads.TREES, default=trees)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument(
        "--only",
        nargs="+",
        choices=[*workloads.contenders("bert"), "timm"],
        help="time these in place of the suites; the first is the baseline",
    )
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args(argv)
    suites = [args.only] if args.only else [SUITES[suite].split() for suite in args.suites]
    results = [measure(tree, names, args.rounds) for tree in args.trees for names in suites]
    workloads.save(args.json, results)


if __name__ == "__main__":
    main()
