"""The peak memory of `layerwise` on an H100, at a size that compiles quickly."""

import pytest

from benchmarks.counts import compiled
from benchmarks.decoder import STACKINGS, Decoder, Run
from support import fitting


def scratch_in_gradients(stacking, **options):
    """The peak beyond the parameters and the state, as a share of a tree of bf16 gradients."""
    depth = 8 if stacking == "list" else 64
    run = Run(Decoder(2**12, 1024, 4096, depth, stacking), length=256, **options)
    params, state, _ = run.arguments()
    peak = fitting.peak_of(compiled.compile_with_host_memory(run.trace()))
    return (peak - fitting.size_of((params, state))) / fitting.size_of(params), depth


@pytest.mark.parametrize("stacking", STACKINGS)
def test_it_holds_the_gradients_of_a_few_layers_where_the_standard_step_holds_all(stacking, h100):
    found, depth = scratch_in_gradients(stacking, max_norm=1.0)
    assert found < 4 / depth
    assert scratch_in_gradients(stacking, max_norm=1.0, is_layerwise=False)[0] > 0.9


@pytest.mark.parametrize("stacking", STACKINGS)
def test_so_it_does_with_micro_batches(stacking, h100):
    found, depth = scratch_in_gradients(stacking, sequences=4)
    inputs = 4 * 256 * 1024 / (4 * 1024 * 1024 + 3 * 1024 * 4096)  # Those of all layers.
    assert found < 6 / depth + inputs  # The sums of the gradients are float32.
