"""The peak memory of the language-model example's steps, at a size that compiles quickly."""

import dataclasses

import pytest

from benchmarks.counts import lm_peak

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
BUDGETS = {"usual": 9.0, "layerwise": 7.0, "8 rows, clipped": 9.6}  # In GB.


@pytest.mark.parametrize("name", BUDGETS)
def test_the_peak_on_an_h100(name, h100):
    assert 6.04 < lm_peak.peak_on_an_h100(CONFIG, lm_peak.STEPS[name], 2048) / 1e9 < BUDGETS[name]
