"""Sequences of tokens for a language model, and how a plain text is cut into them."""

import functools
from typing import Any, NamedTuple

import numpy as np

from support import common, pretrained


class Batch(NamedTuple):
    tokens: Any  # (sequences, length)
    labels: Any  # (sequences, length): the token that follows each of those.
    # (sequences, length). They are 0 where a label is not learned. On average, those of one
    # sequence add up to 1.
    # So each learned token counts the same, however the batch is cut into micro-batches.
    weights: Any


class Text:
    """Rows of up to `length + 1` tokens, of which every tenth is held out."""

    def __init__(
        self,
        tokens: np.ndarray,
        is_learned: np.ndarray,
        bounds: np.ndarray,
        length: int,
        stop_token: int | None = None,
    ) -> None:
        """Row `i` lies from `bounds[i]` to `bounds[i + 1]` in the first two arrays.

        The `stop_token` is the one that the model learns to end an answer with, if there is one.
        """
        self._tokens, self._is_learned, self._bounds = tokens, is_learned, bounds
        self.length, self.stop_token = length, stop_token
        self.training, self._held_out = common.hold_out(np.arange(len(bounds) - 1))

    def batch(self, seed: int, step: int, sequences: int) -> Batch:
        """Each sequence comes once in an epoch. A resumed run sees what an unbroken one would."""
        places = range((step - 1) * sequences, step * sequences)
        pairs = (divmod(place, len(self.training)) for place in places)
        return self.sequences(
            self.training[[_order(seed, e, len(self.training))[i] for e, i in pairs]]
        )

    def held_out(self, most_sequences: int) -> Batch:
        return self.sequences(common.spread_sequences(self._held_out, most_sequences))

    def sequences(self, numbers: np.ndarray) -> Batch:
        """These sequences, padded at the end."""
        tokens = np.zeros((len(numbers), self.length + 1), np.int32)
        weights = np.zeros(tokens.shape, np.float32)
        for i, span in enumerate(map(self._span, numbers)):
            tokens[i, : span.stop - span.start] = self._tokens[span]
            weights[i, : span.stop - span.start] = self._is_learned[span]
        weights = weights[:, 1:]
        return Batch(tokens[:, :-1], tokens[:, 1:], weights * (len(numbers) / weights.sum()))

    def hash(self, most_held_out: int) -> str:
        numbers = [*self.training, *common.spread_sequences(self._held_out, most_held_out)]
        return common.hash_of(self._tokens[self._span(number)] for number in numbers)

    def _span(self, number: int) -> slice:
        return slice(self._bounds[number], self._bounds[number + 1])


@functools.lru_cache(2)
def _order(seed: int, epoch: int, sequences: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(sequences)


def from_plain_text(text: str, tokenizer: Any, length: int, is_marked: bool = True) -> Text:
    """Each sequence starts with a BOS if the tokenizer adds one, and the text ends with an EOS.

    Without `is_marked` there are neither, and the last sequence is dropped if it is short.
    """
    tokens = pretrained.tokenize(text, tokenizer)
    common.require_ten_sequences(len(tokens), 10 * (length + 1), "tokens")
    if not is_marked:
        tokens = tokens[: len(tokens) // (length + 1) * (length + 1)]
    if is_marked and tokenizer.eos_token_id is not None:
        tokens = np.append(tokens, np.int32(tokenizer.eos_token_id))
    if is_marked and tokenizer.encode("a")[0] == tokenizer.bos_token_id:
        tokens = np.insert(tokens, np.s_[::length], tokenizer.bos_token_id)
    # A sequence of one token would have no label.
    starts = np.arange(0, len(tokens) - 1, length + 1)
    bounds = np.append(starts, min(len(tokens), starts[-1] + length + 1))
    return Text(tokens, np.broadcast_to(True, tokens.shape), bounds, length)
