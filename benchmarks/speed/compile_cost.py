"""The processor time and the peak memory of tracing and compiling a step with many leaves.

It also gives the time that `check_precision` takes for them.
"""

import contextlib
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import jax

import optax_lamb
from benchmarks import workloads

TREES = {
    "small": lambda leaves: workloads.uniform(leaves, 1024),
    "bert": lambda leaves: workloads.bert(layers=leaves // 16),  # A layer has 16.
}


def cost(tree: str, leaves: int, name: str) -> dict[str, Any]:
    shapes, contender = TREES[tree](leaves), workloads.contenders("bert")[name]
    inputs = workloads.abstract_inputs(shapes, contender)
    start = time.process_time()
    workloads.jitted_step(contender.optimizer).lower(*inputs).compile()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # In kB, on Linux.
    row = {"contender": name, "seconds": time.process_time() - start, "GB": peak / 1e6}

    jax.clear_caches()
    start = time.process_time()
    with contextlib.suppress(ValueError):  # Some contenders lose steps, by design.
        optax_lamb.check_precision(contender.optimizer, inputs[0])
    return row | {"check_precision, seconds": time.process_time() - start}


def main(argv: list[str] | None = None) -> None:
    parser, names = workloads.argument_parser(__doc__), ["optax.lamb", "lamb-3byte", "adamw-3byte"]
    parser.add_argument("--trees", nargs="+", choices=TREES, default=list(TREES))
    parser.add_argument("--leaves", nargs="+", type=workloads.count, default=[300, 3000])
    parser.add_argument("--only", nargs="+", choices=workloads.contenders("bert"), default=names)
    args, results = parser.parse_args(argv), {}
    # Each has a process of its own, since a peak cannot be reset.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for tree in args.trees:
            for leaves in args.leaves:
                title = f"{leaves} leaves, {tree}"
                results[title] = [pool.submit(cost, tree, leaves, x).result() for x in args.only]
                workloads.print_table(title, results[title])
    workloads.save(args.json, results)


if __name__ == "__main__":
    main()
