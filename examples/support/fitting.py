"""Whether a run fits its devices and its host, worked out before any weight is loaded."""

import argparse
import math
import os
from pathlib import Path
from typing import Any, NoReturn

import jax
import psutil
from flax import nnx
from jax.sharding import Mesh

from support import common, pinned_pool, pretrained, resuming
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


def pinned_pool_for(placed: Any, scratch: int) -> int:
    """The bytes of each GPU's pinned pool, for these arrays and a step's scratch on the host."""
    on_device = [_size_for_each_device(x) for x in jax.tree.leaves(placed)]
    offloaded, batch = _size_for_each_device(placed, "pinned_host"), resuming.SAVED_GB_AT_A_TIME
    return pinned_pool.size_for(offloaded, scratch, on_device, batch * 10**9)


def host_memory_for_files(stepper: Stepper) -> int:
    """The most that loading, saving, restoring or exporting holds in the host's ordinary memory.

    Each goes in pieces, and may hold a piece twice. XLA never gives its pinned memory back, so this
    comes on top of that.
    """
    changing, _ = stepper.shapes
    piece = max(resuming.gb_on_their_way(changing) * 10**9, pretrained.SHARD_BYTES)
    return 2 * min(piece, size_of(stepper.shapes))


def disk_needed(runs: list[Stepper]) -> int:
    """A checkpoint of each run, one that is about to replace another, and the first's export."""
    sizes = [size_of(stepper.shapes[0]) for stepper in runs]
    return sum(sizes) + max(sizes) + size_of(runs[0].abstract)


def room_on_the_host() -> int:
    """A container or a batch job may be allowed less than the machine has."""
    limit = Path("/sys/fs/cgroup/memory.max")
    allowed = limit.read_text().strip() if limit.exists() else "max"
    total: int = psutil.virtual_memory().total
    return total if allowed == "max" else min(total, int(allowed))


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
        each = _size_for_each_device(common.placed(tree, common.shardings(tree, mesh)))
        where = "for" if stepper.offload else "on"
        print(f"  {title}: {in_bytes(size_of(tree))}, with {in_bytes(each)} {where} each device")
    program = stepper.trace(args.batch, args.length, mesh).lower().compile()
    peak = max(peak_of(program), _peak_between_steps(stepper, mesh, held_out))
    room = room_on_each_device()
    print(f"  Peak of the run: {in_bytes(peak)} on each device, of {in_bytes(room)}")
    if peak > room:
        _stop(f"The step of {name} does not fit.", _remedies(args, stepper))
    if stepper.offload:
        sizes: Any = program.memory_analysis()
        pool = pinned_pool_for(stepper.placed_shapes(mesh), sizes.host_temp_size_in_bytes)
        _check_host(args, pool, host_memory_for_files(stepper))
    return program


def _check_host(args: argparse.Namespace, needed: int, for_files: int) -> None:
    """`needed` is the pinned memory for each device."""
    is_gpu = jax.default_backend() == "gpu"
    pool = pinned_pool.chosen_size(needed) * pinned_pool.GIB if is_gpu else needed
    peak, room = pool * jax.local_device_count() + for_files, room_on_the_host()
    print(f"  Peak on the host: {in_bytes(peak)}, of {in_bytes(room)}")
    if peak > room:
        helps = {
            f"A lower {pinned_pool.LIMIT}, or none": pool > needed + pinned_pool.GIB,
            "--offload state, if the weights fit the devices": args.offload == "all",
            **_smaller_modes(args),
            "A smaller --batch or --length, since each layer's inputs wait on the host": True,
        }
        _stop("The run does not fit the host's memory.", helps)
    if is_gpu:
        pinned_pool.require(pool // pinned_pool.GIB)


def _stop(fault: str, helps: dict[str, bool]) -> NoReturn:
    remedies = "".join(f"\n  {remedy}" for remedy, applies in helps.items() if applies)
    raise SystemExit(f"{fault} These would help:{remedies}")


def _size_for_each_device(placed: Any, memory: str = "device") -> int:
    own = (x for x in jax.tree.leaves(placed) if x.sharding.memory_kind == memory)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in own)


def _peak_between_steps(stepper: Stepper, mesh: Mesh, held_out: Batch) -> int:
    """The parameters and the state, and the most that other work needs beside them.

    Saving and restoring need nothing: they go through the host's memory.
    """
    placed = stepper.placed_shapes(mesh)
    model = stepper.model(*placed)
    sizes = [x.size for x in jax.tree.leaves(model)]
    program: Any = held_out_loss.lower(model, held_out).compile()
    arguments = program.memory_analysis().argument_size_in_bytes  # The model is counted below.
    evaluating = peak_of(program) - arguments + size_of(held_out)
    # A chunk in float32, and its parameters and residuals before and after.
    loading = (4 + 2 * (2 + 4)) * min(CHUNK, max(sizes))
    # Exporting takes one layer's kernel. Merging LoRA also takes its product in float32.
    one_kernel = max(x.size // len(x) for x in jax.tree.leaves(model.layers))
    merging, exporting = (2 + 4 + 2) * one_kernel, 2 * one_kernel
    beside = max(evaluating, exporting, merging if stepper.trained is nnx.LoRAParam else loading)
    return _size_for_each_device(placed) + beside


def _gpu_pool_is_limited() -> bool:
    """From jax 0.12.1, a preallocated pool grows to the whole GPU, unless it has a fraction."""
    has_fraction = any(f"XLA_{x}_MEM_FRACTION" in os.environ for x in ("CLIENT", "PYTHON_CLIENT"))
    preallocates = os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") not in ("false", "False", "0")
    grows = jax.__version_info__ >= (0, 12, 1) and preallocates and not has_fraction
    return jax.default_backend() == "gpu" and not grows


def _smaller_modes(args: argparse.Namespace) -> dict[str, bool]:
    return {
        "--mode 3-byte": args.mode in ("12-byte", "5-byte"),
        "--mode 2-byte": args.mode == "3-byte",
        "--mode 0-byte": args.mode in ("3-byte", "2-byte"),
    }


def _remedies(args: argparse.Namespace, stepper: Stepper) -> dict[str, bool]:
    """Each remedy for a step that is too large, and whether it applies."""
    if not stepper.has_masters:
        return {"Leave out --compare.": True}
    sequences = args.batch // jax.device_count()
    # JAX refuses to start if both names of this variable are set.
    fraction = "XLA_PYTHON_CLIENT_MEM_FRACTION"
    fraction = fraction if fraction in os.environ else "XLA_CLIENT_MEM_FRACTION"
    is_old_gpu = jax.default_backend() == "gpu" and common.default_compute() == "float32"
    can_offload = jax.default_backend() != "cpu" and not args.lora
    return {
        f"{fraction}=0.97, if JAX now takes less of the GPU": _gpu_pool_is_limited(),
        "--layerwise, which keeps no tree of gradients": not args.layerwise and not args.lora,
        "--offload state, which keeps it in host memory": can_offload and not args.offload,
        "--offload all, which keeps the weights there too": can_offload and args.offload != "all",
        **_smaller_modes(args),
        f"--micro-batches {sequences}": args.micro_batches < sequences,
        "--compute bfloat16": args.compute == "float32" and not is_old_gpu,
        "A smaller --batch": sequences > 1,
        "A smaller --length": True,
        "--lora 16, which trains only adapters": not args.lora,
    }
