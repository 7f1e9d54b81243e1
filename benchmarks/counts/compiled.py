"""Counts what a step compiled for an H100 or a TPU v5e does. No such device is needed.

These are counts, not timings. The H100 needs `pip install ".[h100]"`, and the TPU
`pip install "jax[tpu]"`.
"""

import math
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

# Set before JAX is imported, or libtpu asks the cloud's metadata address what machine this is.
os.environ["TPU_SKIP_MDS_QUERY"] = "1"

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks import workloads
from benchmarks.counts import machine_code

H100 = """
gpu_device_info {
  cuda_compute_capability { major: 9 }  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  thread_dim_limit_x: 1024  thread_dim_limit_y: 1024  thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  memory_bandwidth: 3352320000000  l2_cache_size: 52428800  device_memory_size: 84942979072
}
platform_name: "CUDA"  device_description_str: "NVIDIA H100 80GB HBM3"
"""
# Colab's usual card. Its compute capability, 7.5, has no bf16 products.
T4 = H100.replace("major: 9", "major: 7 minor: 5").replace("NVIDIA H100 80GB HBM3", "Tesla T4")
T4 = T4.replace("232448", "65536").replace("233472", "65536")  # Its shared memory.
# The machine code is never run, so neither LLVM nor the assembler need optimise it.
OPTIONS: dict[str, dict[str, Any]] = {"cpu": {"xla_backend_optimization_level": 0}}
OPTIONS["h100"] = OPTIONS["t4"] = OPTIONS["cpu"] | {
    "xla_gpu_autotune_level": 0,
    "xla_gpu_disable_gpuasm_optimizations": True,
}
# With no device to tune on, XLA's own matrix kernels fail on some shapes.
WITH_CUBLAS: dict[str, Any] = {"xla_gpu_enable_triton_gemm": False}
KERNELS = ("fusion", "copy", "custom-call")
COLLECTIVE = re.compile(r"(all-\w+|all-to-all|reduce-scatter|collective-permute)(-start)?")


class Instruction(NamedTuple):
    name: str
    opcode: str
    largest: int  # Elements in its largest result.
    moved: int  # Bytes in its operands and results.


def instructions(text: str, computation: str = "ENTRY") -> list[Instruction]:
    """The instructions of one computation of an HLO module."""
    found, written, start = [], {}, text.index(f"\n{computation} ")
    entry = re.sub(r"\]\{[^}]*\}", "]", text[start : text.index("\n}", start)])  # Drops layouts.
    for name, types, opcode, operands in re.findall(r"(%\S+) = (.*?) ([\w-]+)\((.*?)\)", entry):
        results = [
            (int(bits or 8) // 8, math.prod(map(int, re.findall(r"\d+", shape))))
            for bits, shape in re.findall(r"[a-z](\d*)\[([\d,]*)\]", types)
        ]
        written[name] = sum(width * size for width, size in results)
        read = sum(written[operand] for operand in set(re.findall(r"%[^\s,]+", operands)))
        largest = max((size for _, size in results), default=0)
        found.append(Instruction(name[1:], opcode, largest, written[name] + read))
    return found


def devices(target: str, several: bool) -> np.ndarray:
    """A 2-D grid of devices: 1 by 1, or else 2 by 4 H100s or 2 by 8 TPUs."""
    describe = topologies.get_topology_desc
    if target == "cpu":
        found = jax.devices("cpu")
    elif target in ("h100", "t4"):
        topology = "1x1x8" if several else "1x1x1"
        config = H100 if target == "h100" else T4
        found = describe(platform="cuda", topology=topology, target_config=config).devices
    else:
        found = describe("v5e:4x4" if several else "v5e:2x2", "tpu").devices
    grid: np.ndarray = np.array(found)
    return grid.reshape(2, -1) if several else grid[:1].reshape(1, 1)


def lower_for(target: str, jitted: Any, args: Any, spec: Callable[..., Any] | None = None) -> Any:
    """Lowers for one device, or for several if `spec(name, shape)` splits the leaves."""
    mesh = Mesh(devices(target, spec is not None), ("x", "y"))

    def place(path: Any, leaf: Any) -> jax.ShapeDtypeStruct:
        layout = spec(str(getattr(path[-1], "key", "")), leaf.shape) if spec else PartitionSpec()
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(mesh, layout))

    return jitted.lower(*jax.tree.map_with_path(place, args))


def for_counting(lowered: Any, options: dict[str, Any], **placement: Any) -> Any:
    """Compiles a program of which only `as_text` and `memory_analysis` will be called."""
    return lowered.compile(options, **placement)


def compile_for(
    target: str, jitted: Any, args: Any, spec: Callable[..., Any] | None = None, **more: Any
) -> Any:
    return for_counting(lower_for(target, jitted, args, spec), OPTIONS.get(target, {}) | more)


def compile_with_host_memory(traced: jax.stages.Traced) -> Any:
    """Compiles for an H100 a function that was traced on an abstract mesh.

    A device that is not there forgets which arguments are in host memory, but such a mesh does not.
    JAX has no public way to name the compiler for it.
    """
    found = tuple(devices("h100", several=False).ravel())
    lowered: Any = traced.lower(lowering_platforms=("cuda",))
    lowered._lowering.compile_args["backend"] = found[0].client
    return for_counting(lowered, OPTIONS["h100"] | WITH_CUBLAS, device_assignment=found)


def counts(program: Any, shapes: workloads.Shapes, computation: str = "ENTRY") -> dict[str, Any]:
    text, size = program.as_text(), sum(map(math.prod, shapes.values()))
    kernels = [x for x in instructions(text, computation) if x.opcode in KERNELS]
    return {
        "kernels": len(kernels),
        "bytes/param": sum(x.moved for x in kernels) / size,
        "scratch/param": program.memory_analysis().temp_size_in_bytes / size,
    }


def compile_step(
    target: str,
    shapes: workloads.Shapes,
    contender: workloads.Contender,
    layout: Callable[[str, tuple[int, ...]], PartitionSpec] | None = None,
) -> Any:
    def spec(name: str, shape: tuple[int, ...]) -> PartitionSpec:
        return layout(name, shape) if layout and shapes.get(name) == shape else PartitionSpec()

    step, inputs = (
        workloads.jitted_step(contender.optimizer),
        workloads.abstract_inputs(shapes, contender),
    )
    return compile_for(target, step, inputs, spec if layout else None)


def count_step(target: str, shapes: workloads.Shapes, contender: workloads.Contender) -> Any:
    return counts(compile_step(target, shapes, contender), shapes)


def passes(
    contender: workloads.Contender, shape: tuple[int, ...] = (4096, 4096)
) -> list[machine_code.Pass]:
    """The H100's kernels that go over a single large leaf, with their machine code counted."""
    inputs, size = workloads.abstract_inputs({"leaf": shape}, contender), math.prod(shape)
    lowered = lower_for("h100", workloads.jitted_step(contender.optimizer), inputs)
    with tempfile.TemporaryDirectory() as dump:
        options = {"xla_gpu_autotune_level": 0, "xla_dump_to": dump, "xla_dump_emitter_re": ".*"}
        return [
            machine_code.count_pass(Path(dump), x.name, round(x.moved / size), size)
            for x in instructions(lowered.compile(options).as_text())
            if x.opcode == "fusion" and x.moved >= size
        ]


def arithmetic(names: list[str]) -> list[dict[str, Any]]:
    rows = []
    for name in names:
        found = passes(workloads.contenders("large")[name])
        bound = sum(x.bound for x in found)
        rows.append(
            {
                "contender": name,
                "bytes": " + ".join(f"{x.moved:.0f}" for x in found),
                "instructions": " + ".join(f"{x.instructions:.0f}" for x in found),
                "narrowest load": min(x.narrowest_load for x in found),
                "bound": bound,
                "bound/bytes": bound / sum(x.moved for x in found),
            }
        )
    workloads.print_table("h100, each pass over one element (counts, not timings)", rows)
    return rows


def one_device(target: str, tree: str, names: list[str]) -> list[dict[str, Any]]:
    shapes, contenders = workloads.TREES[tree](), workloads.contenders(tree)
    rows = [{"contender": name} | count_step(target, shapes, contenders[name]) for name in names]
    workloads.print_table(f"{target}, {tree} (counts, not timings)", rows)
    return rows


def fully_sharded(name: str, shape: tuple[int, ...]) -> PartitionSpec:
    return PartitionSpec(("x", "y")) if shape[0] % 16 == 0 else PartitionSpec(None, ("x", "y"))


def two_dimensional(name: str, shape: tuple[int, ...]) -> PartitionSpec:
    """As in tensor parallelism, the kernels that end a block are split the other way round."""
    axes = ("y", "x") if "out" in name or "down" in name else ("x", "y")
    return PartitionSpec(*axes[-len(shape) :])


def several_devices(target: str, name: str) -> list[dict[str, Any]]:
    layouts = {"fully sharded": fully_sharded, "2-D": two_dimensional}
    cases = [(f"{n} layers", workloads.bert(n, 768, 30720), x) for x in layouts for n in (12, 24)]
    rows = []
    for tree, shapes, layout in [*cases, ("7 B", workloads.bert(34, 4096, 32000), "fully sharded")]:
        contender = workloads.contenders("bert")[name]
        program = compile_step(target, shapes, contender, layouts[layout])
        found = [x for x in instructions(program.as_text()) if COLLECTIVE.fullmatch(x.opcode)]
        memory = program.memory_analysis()
        rows.append(
            {
                "tree": tree,
                "M params": sum(map(math.prod, shapes.values())) / 1e6,
                "layout": layout,
                "collectives": len(found),
                "largest, elements": max(x.largest for x in found),
                "GB/device": memory.argument_size_in_bytes / 1e9,
                "scratch GB/device": memory.temp_size_in_bytes / 1e9,
            }
        )
    workloads.print_table(f"{devices(target, True).size} x {target}, {name} (counts)", rows)
    return rows


def main() -> None:
    names = list(workloads.contenders("bert"))
    parser = workloads.argument_parser(__doc__)
    parser.add_argument(
        "--targets", nargs="+", choices=["h100", "tpu", "cpu"], default=["h100", "tpu"]
    )
    parser.add_argument("--only", nargs="+", choices=names)
    parser.add_argument("--tree", choices=workloads.TREES, help="default: bert; large for the TPU")
    parser.add_argument("--sharded", action="store_true", help="count collectives and memory")
    parser.add_argument("--instructions", action="store_true", help="count the H100's machine code")
    args = parser.parse_args()

    os.environ.update(TPU_ACCELERATOR_TYPE="v5litepod-4", TPU_WORKER_HOSTNAMES="localhost")
    jax.config.update("jax_platforms", "cpu")
    if args.instructions:
        workloads.save(args.json, {"h100": arithmetic(args.only or names)})
        return
    results = {}
    for target in args.targets:
        # On a whole model, the TPU's prefetches into on-chip memory blur the count of bytes.
        tree = args.tree or ("large" if target == "tpu" else "bert")
        results[target] = (
            [row for name in args.only or ["lamb-12byte"] for row in several_devices(target, name)]
            if args.sharded
            else one_device(target, tree, args.only or names)
        )
    workloads.save(args.json, results)


if __name__ == "__main__":
    main()
