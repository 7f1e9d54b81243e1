"""What a step may cost, as counts from programs compiled for one layer of BERT-base.

Results stay right when XLA fuses differently, so only these tests notice. Bytes are per parameter.
"""

import functools
import re
import zlib

import jax
import pytest

from benchmarks import workloads
from benchmarks.counts import compiled
from benchmarks.speed import stopwatch

pytestmark = pytest.mark.skipif(jax.__version_info__ < (0, 10), reason="It fuses differently.")
SHAPES, CONTENDERS = workloads.TREES["bert-1"](), workloads.contenders("bert-1")

# Kernels and bytes moved on an H100, and bytes of scratch on a CPU.
BUDGETS = {
    "lamb": (41, 40.1, 0.3),
    "lamb-12byte": (41, 44.1, 0.3),
    "lamb-10byte": (41, 38.1, 1.2),
    "lamb-4byte": (45, 20.1, 0.3),
    "lamb-3byte": (47, 17.1, 1.2),
    "lamb-2byte": (47, 14.1, 0.3),
    "adamw-12byte": (17, 30.1, 0.01),
    "adamw-3byte": (22, 12.1, 1.2),
    "adamw-2byte": (21, 10.1, 0.01),
    "lamb-no-master": (41, 32.1, 0.3),
    "lamb-clipped": (68, 44.1, 0.3),
    "lamb-fp16-scaled": (64, 46.1, 0.3),
    "parts": (40, 40.1, 4.3),
    "lion-3byte": (19, 12.1, 3),
    "sgd-bf16": (15, 22.1, 0.01),
    "sgd-split": (15, 18.1, 1.2),
    "sgd-2byte": (19, 10.1, 0.01),
}
# The H100's machine instructions for each element of a large leaf, in all passes together.
INSTRUCTIONS = {
    "adamw": 34,
    "adamw-12byte": 88,
    "adamw-5byte": 112,
    "adamw-4byte": 89,
    "adamw-3byte": 143,
    "adamw-2byte": 119,
    "lamb": 60,
    "lamb-12byte": 129,
    "lamb-5byte": 150,
    "lamb-4byte": 118,
    "lamb-3byte": 197,
    "lamb-2byte": 164,
    "sgd-2byte": 50,
}


@functools.cache
def counts(target, name):
    return compiled.count_step(target, SHAPES, CONTENDERS[name])


@pytest.mark.parametrize("name", BUDGETS)
def test_on_an_h100(name, h100):
    (kernels, moved, _), found = BUDGETS[name], counts("h100", name)
    assert found["kernels"] <= kernels
    assert CONTENDERS[name].least_bytes <= found["bytes/param"] <= moved
    assert found["scratch/param"] <= (0.04 if name.startswith(("lamb-3", "lamb-2")) else 0.01)


@pytest.mark.parametrize("name", INSTRUCTIONS)
def test_an_h100_is_bound_by_bytes_or_nearly(name, disassembler):
    passes = compiled.passes(CONTENDERS[name])
    assert sum(x.moved for x in passes) == CONTENDERS[name].least_bytes
    assert 0.8 < sum(x.instructions for x in passes) / INSTRUCTIONS[name] <= 1
    is_packed = name in ("adamw-3byte", "adamw-2byte", "lamb-3byte", "lamb-2byte")
    assert sum(x.bound for x in passes) / CONTENDERS[name].least_bytes <= (1.2 if is_packed else 1)
    assert min(x.narrowest_load for x in passes) >= 4


@pytest.mark.parametrize("name", BUDGETS)
def test_scratch_on_a_cpu(name):
    assert counts("cpu", name)["scratch/param"] <= BUDGETS[name][2]


@pytest.mark.parametrize("shape", [(768, 50257), (3, 3, 128, 128), (64, 256), (4096, 16)], ids=str)
def test_odd_vocabularies_convolutions_and_adapters_on_an_h100(shape, h100):
    found = compiled.count_step("h100", workloads.uniform(1, *shape), CONTENDERS["lamb-12byte"])
    assert found["bytes/param"] <= 44.6
    assert found["scratch/param"] <= 0.5


def test_a_leaf_with_few_rows_stores_no_part_of_its_packing(h100):
    found = compiled.count_step("h100", workloads.uniform(1, 512, 512), CONTENDERS["lamb-3byte"])
    assert found["bytes/param"] <= 17.3
    assert found["scratch/param"] <= 0.25


def test_a_large_leaf_stores_no_part_of_its_stochastic_rounding(h100):
    found = compiled.count_step("h100", workloads.uniform(1, 30522, 768), CONTENDERS["lamb-4byte"])
    assert found["bytes/param"] <= 20.1


def test_muon_with_a_narrow_moment_needs_no_more_scratch_than_in_float32(h100):
    """The kernels of four layers. Copies of the moments would grow with their number."""
    shapes = {k: x for k, x in workloads.bert(4).items() if "layer" in k and "kernel" in k}
    ours, optaxs = (
        compiled.count_step("h100", shapes, CONTENDERS[x]) for x in ("muon-3byte", "optax.muon")
    )
    assert ours["scratch/param"] <= optaxs["scratch/param"] + 0.001  # For the seeds.
    assert ours["bytes/param"] < optaxs["bytes/param"]


@pytest.mark.parametrize("name", ["lion", "muon"])
def test_a_narrow_moment_adds_no_collective_on_eight_h100s(name, h100):
    def collectives(contender):
        shapes = workloads.uniform(1, 1024, 256)
        program = compiled.compile_step("h100", shapes, contender, compiled.fully_sharded)
        return len(re.findall(rf" {compiled.COLLECTIVE.pattern}\(", program.as_text()))

    assert collectives(CONTENDERS[f"{name}-3byte"]) <= collectives(CONTENDERS[f"optax.{name}"])


def test_an_accumulators_choice_of_moments_fuses_with_their_update(h100):
    shapes = workloads.uniform(2, 768, 3072)
    assert compiled.count_step("h100", shapes, CONTENDERS["lamb-multisteps"])["bytes/param"] <= 56.1


def test_small_leaves_add_little_to_the_cpus_program_for_a_large_model():
    """Its length decides the time to compile it. Beside a short table, they are not stacked."""

    def length(rows, leaves):
        shapes = {"table": (rows, 1024)} | workloads.uniform(leaves, 768)
        return (
            compiled.compile_step("cpu", shapes, CONTENDERS["lamb-12byte"]).as_text().count(" = ")
        )

    alone = length(8192, 0)
    assert length(8192, 32) - alone < (length(1024, 32) - alone) / 3


@pytest.mark.parametrize("name", ["lamb-3byte", "adamw-3byte"])
def test_hundreds_of_small_leaves_with_packed_moments_make_a_short_program(name):
    """The compiler's memory grows with its length. Apart, a leaf takes over 240 instructions."""
    program = compiled.compile_step("cpu", workloads.uniform(272, 1024), CONTENDERS[name])
    assert program.as_text().count(" = ") < 272 * 120


def test_leaves_of_one_shape_share_their_kernels_on_a_cpu():
    """Only equal kernels are compiled once, so no leaf's salt may be a constant in one."""
    program = compiled.compile_step("cpu", workloads.uniform(2, 64, 768), CONTENDERS["adamw-3byte"])
    salts = [zlib.crc32(f"{x}:leaf{i}".encode()) for x in ("param", "packed2") for i in range(2)]
    kernels, rest = program.as_text().split("\nENTRY")
    assert all(str(x) in rest and str(x) not in kernels for x in salts)


@pytest.mark.parametrize("target", ["cpu", "h100"])
def test_the_timed_loop_repeats_the_whole_step_and_adds_only_a_counter(target, request):
    if target == "h100":
        request.getfixturevalue("h100")
    contender = CONTENDERS["lamb-clipped"]
    loop = stopwatch.looped(workloads.stepper(contender.optimizer), 5)
    program = compiled.compile_for(target, loop, [workloads.abstract_inputs(SHAPES, contender)])
    body = re.search(r" while\(.* body=(%[^\s,]+)", program.as_text())[1]
    found, once = compiled.counts(program, SHAPES, body), counts(target, "lamb-clipped")
    assert found == pytest.approx(once | {"kernels": once["kernels"] + 1}, abs=0.01)
