"""A text as batches for masked-language modelling."""

from typing import Any, NamedTuple

import numpy as np

from support import common, pretrained

MASKED_SHARE = 0.15


class Batch(NamedTuple):
    tokens: np.ndarray  # (..., length), some of them corrupted.
    places: np.ndarray  # (..., predictions)
    labels: np.ndarray  # (..., predictions): the true tokens at those places.


class MaskedText:
    def __init__(self, text: str, tokenizer: Any, length: int) -> None:
        special: list[Any] = [*map(tokenizer.get_vocab().get, ("[CLS]", "[SEP]", "[MASK]"))]
        if None in special:
            raise SystemExit("The tokenizer of --model needs the tokens [CLS], [SEP] and [MASK].")
        self._start, self._end, self._mask = special
        self._vocabulary = len(tokenizer)
        tokens = pretrained.tokenize(text, tokenizer)
        self.training, self._held_out = common.split_sequences(tokens, length - 2, "tokens")

    def batch(self, seed: int, step: int, shape: tuple[int, ...]) -> Batch:
        """It depends on its arguments alone, so a resumed run sees what an unbroken one would."""
        rng = np.random.default_rng([seed, step])
        return self._corrupt(self.training[rng.integers(len(self.training), size=shape)], rng)

    def held_out(self, most_sequences: int) -> Batch:
        sequences = common.spread_sequences(self._held_out, most_sequences)
        return self._corrupt(sequences, np.random.default_rng(0))

    def _corrupt(self, sequences: np.ndarray, rng: np.random.Generator) -> Batch:
        """Of the chosen tokens 80% are masked, 10% replaced at random, and 10% kept."""
        edge = np.ones_like(sequences[..., :1])
        tokens = np.concatenate([self._start * edge, sequences, self._end * edge], axis=-1)
        chosen = max(1, round(MASKED_SHARE * sequences.shape[-1]))
        places = 1 + rng.random(sequences.shape).argsort()[..., :chosen]
        labels, draw = np.take_along_axis(tokens, places, -1), rng.random(places.shape)
        others = rng.integers(self._vocabulary, size=places.shape)
        shown = np.select([draw < 0.8, draw < 0.9], [self._mask, others], labels)
        np.put_along_axis(tokens, places, shown, -1)
        return Batch(tokens, places, labels)
