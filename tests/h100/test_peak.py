"""The peak memory of the language-model example's steps, at a size that compiles quickly."""

import dataclasses

import pytest

from benchmarks.counts import lm_peak
from support import fitting

# Its parameters and state take 6.04 GB, and a tree of gradients would take 2.42 more. At 2,048
# tokens both its attention and its loss go in chunks, and a row's inputs of all layers take 0.27.
CONFIG = dataclasses.replace(
    lm_peak.MODELS["Llama-3-8B"],
    vocab_size=2**16,
    hidden_size=1024,
    intermediate_size=4096,
    num_attention_heads=8,
    num_hidden_layers=64,
)
BUDGETS = {  # In GB, by the example's flags.
    "--batch 1": 9.0,
    "--batch 1 --layerwise": 7.0,
    "--batch 8 --micro-batches 8 --max-norm 1 --layerwise": 9.6,
}


@pytest.mark.parametrize("flags", BUDGETS)
def test_the_peak_on_an_h100(flags, h100):
    peak = fitting.peak_of(lm_peak.step_on_an_h100(CONFIG, flags, 2048))
    assert 6.04 < peak / 1e9 < BUDGETS[flags]
