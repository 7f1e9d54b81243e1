"""Timing that is true on an accelerator, where one step can take less time than its dispatch."""

import gc
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

SAMPLES = 3  # For each turn.


class Runner(NamedTuple):
    # Puts arrays on the device, and returns what takes `steps` steps on them and waits for that.
    load: Callable[[], Callable[[], None]]
    steps: int
    compile_s: float | None = None
    scratch_bytes: int | None = None


def looped(step: Callable[..., Any], steps: int) -> Any:
    """One program for that many calls of `*carry = step(*carry, inputs)`."""

    def body(_: Any, arrays: Any) -> Any:
        # Or XLA could do the work that depends on the inputs alone, such as a norm, just once.
        *carry, inputs = lax.optimization_barrier(arrays)
        return *step(*carry, inputs), inputs

    # With a fixed count, a GPU's host need not wait for a step to learn if there is another.
    return jax.jit(
        lambda arrays: lax.fori_loop(0, steps, body, arrays),
        donate_argnums=0,
        # The CPU would make one kernel of a loop over small leaves, unlike any real step.
        compiler_options={"xla_disable_hlo_passes": "small-while-loop-hoisting"},
    )


def jax_runner(
    step: Callable[..., Any], shapes: tuple[Any, ...], make: Callable[[], Any], steps: int
) -> Runner:
    """Compiles for arrays like `shapes`, which `make` puts on the device anew for each turn."""
    jax.clear_caches()
    gc.collect()
    gc.freeze()  # Or later contenders would pay for scanning the earlier ones' programs.
    start = time.perf_counter()
    program = looped(step, steps).lower(shapes).compile()
    compile_s = time.perf_counter() - start

    def load() -> Callable[[], None]:
        arrays = make()

        def run() -> None:
            nonlocal arrays
            arrays = jax.block_until_ready(program(arrays))

        return run

    return Runner(load, steps, compile_s, program.memory_analysis().temp_size_in_bytes)


def _turn(runner: Runner) -> list[float]:
    run, ends = runner.load(), []
    for _ in range(1 + SAMPLES):  # The first warms up.
        run()
        ends.append(time.perf_counter())
    return list(np.diff(ends) / runner.steps)


def interleave(runners: dict[str, Runner], rounds: int) -> dict[str, np.ndarray]:
    """The quartiles of each runner's seconds per step. One runner's arrays exist at a time."""
    turns = np.array([[_turn(runner) for runner in runners.values()] for _ in range(rounds)])
    return dict(zip(runners, np.percentile(turns, [25, 50, 75], axis=(0, 2)).T, strict=True))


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
