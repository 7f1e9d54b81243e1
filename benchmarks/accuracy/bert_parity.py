"""Compares the BERT example's logits with those of transformers, which must be installed.

Usage: python -m benchmarks.accuracy.bert_parity [Hugging Face name or folder]
"""

import sys

import jax
import numpy as np
import torch
import transformers
from flax import nnx

from support import bert

SENTENCES = [
    "The capital of France is [MASK].",
    "A naïve [MASK] raises an exception when the list is empty.",
    "Large batches need a [MASK] learning rate, and a longer warm-up.",
]


@jax.default_matmul_precision("highest")  # Or a recent GPU would use TF32.
def main(name: str = "google-bert/bert-base-uncased") -> None:
    source = bert.Source(name)
    ours = nnx.merge(bert.abstract(source.config, "float32")[0], source.load())
    theirs = transformers.BertForMaskedLM.from_pretrained(name).eval()
    for sentence in SENTENCES:
        tokens = np.array([source.tokenizer.encode(sentence)])
        wanted = theirs(torch.from_numpy(tokens)).logits.detach().numpy()
        error = np.abs(ours(tokens, np.arange(tokens.size)[None]) - wanted).max()
        print(f"largest difference {error:.1e} in logits up to {np.abs(wanted).max():.0f}")
        assert error < 1e-3, sentence


if __name__ == "__main__":
    main(*sys.argv[1:])
