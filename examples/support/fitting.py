"""Whether a run fits its devices, worked out before any weight is loaded."""

import argparse
import math
from typing import Any

import jax
import psutil
from flax import nnx
from jax.sharding import Mesh

from support import common
from support.common import in_bytes
from support.lm_steps import Stepper


def size_of(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def peak_of(program: jax.stages.Compiled) -> int:
    """The bytes on each device during a step: its arguments, its new results and its scratch."""
    sizes: Any = program.memory_analysis()
    results = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return sizes.argument_size_in_bytes + results + sizes.temp_size_in_bytes


def room_on_each_device() -> int:
    if statistics := jax.local_devices()[0].memory_stats():
        return statistics["bytes_limit"]
    return psutil.virtual_memory().total // jax.local_device_count()  # A CPU keeps no statistics.


def compile_and_check(
    name: str, stepper: Stepper, args: argparse.Namespace, mesh: Mesh
) -> jax.stages.Compiled:
    """Prints what the step will take, and stops if that is too much."""
    trained = nnx.state(stepper.abstract, stepper.trained)
    counts = (sum(x.size for x in jax.tree.leaves(tree)) for tree in (trained, stepper.abstract))
    print("{} trains {:,} of {:,} parameters.".format(name, *counts))
    state = jax.eval_shape(stepper.tx.init, trained)
    for title, tree in (("Parameters", stepper.abstract), ("Optimizer state", state)):
        leaves = jax.tree.leaves(tree)
        pairs = zip(leaves, common.shardings(leaves, mesh), strict=True)
        each = sum(math.prod(split.shard_shape(x.shape)) * x.dtype.itemsize for x, split in pairs)
        print(f"  {title}: {in_bytes(size_of(tree))}, with {in_bytes(each)} on each device")
    program = stepper.lower(args.batch, args.length, mesh).compile()
    peak, room = peak_of(program), room_on_each_device()
    print(f"  Peak of the compiled step: {in_bytes(peak)} on each device, of {in_bytes(room)}")
    if peak > room:
        remedies = "".join(f"\n  {x}" for x in _remedies(args, stepper))
        raise SystemExit(f"The step of {name} does not fit. These would help:{remedies}")
    return program


def _remedies(args: argparse.Namespace, stepper: Stepper) -> list[str]:
    if not stepper.has_masters:
        return ["Leave out --compare."]
    is_gpu, rows = jax.default_backend() == "gpu", args.batch // jax.device_count()
    helps = {
        "XLA_PYTHON_CLIENT_MEM_FRACTION=0.97, if JAX now takes only 75% of the GPU": is_gpu,
        "--layerwise, which keeps no tree of gradients": not args.layerwise and not args.lora,
        "--mode 3-byte": args.mode in ("12-byte", "5-byte"),
        "--mode 2-byte": args.mode == "3-byte",
        f"--micro-batches {rows}": args.micro_batches < rows,
        "--compute bfloat16": args.compute == "float32",
        "A smaller --batch": rows > 1,
        "A smaller --length": True,
        "--lora 16, which trains only adapters": not args.lora,
    }
    return [remedy for remedy, applies in helps.items() if applies]
