"""Whether a run fits its devices, worked out before any weight is loaded."""

import argparse
import math
import os
from typing import Any

import jax
import psutil
from flax import nnx
from jax.sharding import Mesh

from support import common
from support.common import in_bytes
from support.lm_steps import Stepper, held_out_loss
from support.lm_text import Batch

CHUNK = 2**22  # The weights that start their masters at a time.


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
    name: str, stepper: Stepper, args: argparse.Namespace, mesh: Mesh, held_out: Batch
) -> jax.stages.Compiled:
    """Prints what the run will take, and stops if that is too much."""
    trained = nnx.state(stepper.abstract, stepper.trained)
    counts = (sum(x.size for x in jax.tree.leaves(tree)) for tree in (trained, stepper.abstract))
    print("{} trains {:,} of {:,} parameters.".format(name, *counts))
    state = jax.eval_shape(stepper.tx.init, trained)
    for title, tree in (("Parameters", stepper.abstract), ("Optimizer state", state)):
        each = _size_on_each_device(tree, mesh)
        print(f"  {title}: {in_bytes(size_of(tree))}, with {in_bytes(each)} on each device")
    program = stepper.lower(args.batch, args.length, mesh).compile()
    peak = max(peak_of(program), _peak_between_steps(stepper, mesh, held_out))
    room = room_on_each_device()
    print(f"  Peak of the run: {in_bytes(peak)} on each device, of {in_bytes(room)}")
    if peak > room:
        remedies = "".join(f"\n  {x}" for x in _remedies(args, stepper))
        raise SystemExit(f"The step of {name} does not fit. These would help:{remedies}")
    return program


def _size_on_each_device(tree: Any, mesh: Mesh) -> int:
    leaves = jax.tree.leaves(tree)
    pairs = zip(leaves, common.shardings(leaves, mesh), strict=True)
    return sum(math.prod(split.shard_shape(x.shape)) * x.dtype.itemsize for x, split in pairs)


def _peak_between_steps(stepper: Stepper, mesh: Mesh, held_out: Batch) -> int:
    """The parameters and the state, and the most that other work needs beside them.

    Saving, restoring and exporting need nothing: they go through the host's memory.
    """
    model, sizes = stepper.abstract, [x.size for x in jax.tree.leaves(stepper.abstract)]
    placed = jax.tree.map(
        lambda x, split: x.update(sharding=split), model, common.shardings(model, mesh)
    )
    evaluating = peak_of(held_out_loss.lower(placed, held_out).compile()) - _size_on_each_device(
        model, mesh
    )
    # A chunk in float32, and its parameters and residuals before and after.
    loading = (4 + 2 * (2 + 4)) * min(CHUNK, max(sizes))
    # One layer's kernel, its product in float32, and the result.
    merging = (2 + 4 + 2) * max(x.size // len(x) for x in jax.tree.leaves(model.layers))
    beside = max(evaluating, merging if stepper.trained is nnx.LoRAParam else loading)
    return _size_on_each_device(stepper.shapes(), mesh) + beside


def _gpu_pool_is_limited() -> bool:
    """From jax 0.12.1, a preallocated pool grows to the whole GPU, unless it has a fraction."""
    has_fraction = any(f"XLA_{x}_MEM_FRACTION" in os.environ for x in ("CLIENT", "PYTHON_CLIENT"))
    preallocates = os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") not in ("false", "False", "0")
    grows = jax.__version_info__ >= (0, 12, 1) and preallocates and not has_fraction
    return jax.default_backend() == "gpu" and not grows


def _remedies(args: argparse.Namespace, stepper: Stepper) -> list[str]:
    if not stepper.has_masters:
        return ["Leave out --compare."]
    rows = args.batch // jax.device_count()
    # JAX refuses to start if both names of this variable are set.
    fraction = "XLA_PYTHON_CLIENT_MEM_FRACTION"
    fraction = fraction if fraction in os.environ else "XLA_CLIENT_MEM_FRACTION"
    is_old_gpu = jax.default_backend() == "gpu" and common.default_compute() == "float32"
    helps = {
        f"{fraction}=0.97, if JAX now takes less of the GPU": _gpu_pool_is_limited(),
        "--layerwise, which keeps no tree of gradients": not args.layerwise and not args.lora,
        "--mode 3-byte": args.mode in ("12-byte", "5-byte"),
        "--mode 2-byte": args.mode == "3-byte",
        f"--micro-batches {rows}": args.micro_batches < rows,
        "--compute bfloat16": args.compute == "float32" and not is_old_gpu,
        "A smaller --batch": rows > 1,
        "A smaller --length": True,
        "--lora 16, which trains only adapters": not args.lora,
    }
    return [remedy for remedy, applies in helps.items() if applies]
