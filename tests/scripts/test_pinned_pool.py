"""The pinned memory that the language-model example asks for, against a model of XLA's rule."""

import functools
import math
import os
import random
import subprocess
import sys

import jax
import pytest

from allocator import Allocator
from benchmarks.counts import lm_peak
from manual import ROOT
from support import fitting, pinned_pool

GIB, BATCH_OF_A_CHECKPOINT = 2**30, 8 * 10**9
RUNS = {
    "8B": ("Llama-3-8B", "state", 1),
    "32B": ("Qwen3-32B", "state", 1),
    "70B": ("Llama-3-70B", "all", 8),
}


@functools.cache
def arrays_of(name):
    """Each array's size and whether it is on the host, the saved inputs, and the pool's size."""
    model, offload, sequences = RUNS[name]
    config, mesh = lm_peak.MODELS[model], jax.sharding.AbstractMesh((1,), ("data",))
    placed = lm_peak.plan(config, f"--offload {offload}")[0].placed_shapes(mesh)
    arrays = [
        (x.size * x.dtype.itemsize, x.sharding.memory_kind == "pinned_host")
        for x in jax.tree.leaves(placed)
    ]
    inputs = 2 * sequences * 4096 * config.hidden_size * config.num_hidden_layers
    return arrays, inputs, math.ceil(fitting.pinned_pool_for(placed, inputs) / GIB) * GIB


def replay(name, pool, seed):
    """Starts a run, resumes it with its arrays in any order, and steps and saves it twice."""
    (arrays, inputs, _), rng = arrays_of(name), random.Random(seed)

    def load(arrays):
        kept, passing = [], []
        for size, is_on_host in arrays:
            if is_on_host or size < GIB:
                (kept if is_on_host else passing).append(pool.allocate(size))
            if passing and rng.random() < 0.5:
                pool.free(passing.pop(0))
        for block in passing:
            pool.free(block)
        return kept

    def save(arrays):
        batches = [[]]
        for size, is_on_host in arrays:
            if batches[-1] and sum(x for x, _ in batches[-1]) + size > BATCH_OF_A_CHECKPOINT:
                batches.append([])
            batches[-1].append((size, is_on_host))
        previous = []
        for batch in [*batches, []]:
            copies = [pool.allocate(size) for size, is_on_host in batch if not is_on_host]
            for block in previous:
                pool.free(block)
            previous = copies

    for block in load(arrays):
        pool.free(block)
    load(rng.sample(arrays, len(arrays)))
    for _ in range(2):
        pool.free(pool.allocate(inputs))
        save(rng.sample(arrays, len(arrays)))
    return pool.pool


def failures(name, limit, is_preallocated):
    def fails(seed):
        try:
            replay(name, Allocator(limit, is_preallocated), seed)
        except MemoryError:
            return True
        return False

    return sum(map(fails, range(200)))


@pytest.mark.parametrize("name", RUNS)
def test_the_pool_is_enough_in_any_order_and_not_much_more(name):
    *_, size = arrays_of(name)
    assert not failures(name, size, is_preallocated=True)
    assert failures(name, int(0.85 * size), is_preallocated=True)


def test_without_a_limit_the_pool_of_the_8b_run_would_double_up_to_64_gib():
    assert replay("8B", Allocator(64 * GIB, False), 0) == 64 * GIB > 1.4 * arrays_of("8B")[2]


def test_the_same_limit_would_not_do_for_a_pool_that_grows():
    assert failures("70B", arrays_of("70B")[2], is_preallocated=False)


def test_a_process_starts_again_once_with_the_settings(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import os, sys\n"
        "from support import pinned_pool as pool\n"
        "try:\n"
        "    pool.require(pool.chosen_size(10**10))\n"
        "except pool.NotSetUp as fault:\n"
        "    fault.start_again()\n"
        "print(os.environ[pool.LIMIT], os.environ[pool.AT_ONCE], sys.argv[1:])\n"
    )
    settings = {k: x for k, x in os.environ.items() if k != pinned_pool.LIMIT}
    settings["PYTHONPATH"] = str(ROOT / "examples")
    printed = subprocess.check_output([sys.executable, script, "a b"], env=settings, text=True)
    assert printed.count("Starting again") == 1 and printed.endswith("10 true ['a b']\n")
