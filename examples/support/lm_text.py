"""A plain text, or a file of chats, as rows of tokens for a language model."""

import array
import functools
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from support import common, pretrained

_EXAMPLE = '{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", ...}]}'


class Batch(NamedTuple):
    tokens: Any  # (rows, length)
    labels: Any  # (rows, length): the token that follows each of those.
    # (rows, length). They are 0 where a label is not learned, and a row's add up to 1 on average.
    # So each learned token counts the same, however the batch is cut into micro-batches.
    weights: Any


class Text:
    """Rows of up to `length + 1` tokens, of which every tenth is held out."""

    def __init__(
        self, tokens: np.ndarray, is_learned: np.ndarray, bounds: np.ndarray, length: int
    ) -> None:
        """Row `i` lies from `bounds[i]` to `bounds[i + 1]` in the first two arrays."""
        self._tokens, self._is_learned, self._bounds = tokens, is_learned, bounds
        self.length = length
        self.training, self._held_out = common.hold_out(np.arange(len(bounds) - 1))

    def batch(self, seed: int, step: int, rows: int) -> Batch:
        """Each row comes once in an epoch. A resumed run sees what an unbroken one would."""
        places = range((step - 1) * rows, step * rows)
        pairs = (divmod(place, len(self.training)) for place in places)
        return self.rows(self.training[[_order(seed, e, len(self.training))[i] for e, i in pairs]])

    def held_out(self, most_rows: int) -> Batch:
        return self.rows(common.spread_rows(self._held_out, most_rows))

    def rows(self, numbers: np.ndarray) -> Batch:
        """These rows, padded at the end."""
        tokens = np.zeros((len(numbers), self.length + 1), np.int32)
        weights = np.zeros(tokens.shape, np.float32)
        for i, span in enumerate(map(self._span, numbers)):
            tokens[i, : span.stop - span.start] = self._tokens[span]
            weights[i, : span.stop - span.start] = self._is_learned[span]
        weights = weights[:, 1:]
        return Batch(tokens[:, :-1], tokens[:, 1:], weights * (len(numbers) / weights.sum()))

    def hash(self, most_held_out_rows: int) -> str:
        numbers = [*self.training, *common.spread_rows(self._held_out, most_held_out_rows)]
        return common.hash_of(self._tokens[self._span(number)] for number in numbers)

    def _span(self, number: int) -> slice:
        return slice(self._bounds[number], self._bounds[number + 1])


@functools.lru_cache(2)
def _order(seed: int, epoch: int, rows: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(rows)


def from_plain_text(text: str, tokenizer: Any, length: int, is_marked: bool = True) -> Text:
    """Each row starts with a BOS if the tokenizer adds one, and the text ends with an EOS.

    Without `is_marked` there are neither, and the last row is dropped if it is short.
    """
    tokens = pretrained.tokenize(text, tokenizer)
    common.require_ten_rows(len(tokens), 10 * (length + 1), "tokens")
    if not is_marked:
        tokens = tokens[: len(tokens) // (length + 1) * (length + 1)]
    if is_marked and tokenizer.eos_token_id is not None:
        tokens = np.append(tokens, np.int32(tokenizer.eos_token_id))
    if is_marked and tokenizer.encode("a")[0] == tokenizer.bos_token_id:
        tokens = np.insert(tokens, np.s_[::length], tokenizer.bos_token_id)
    starts = np.arange(0, len(tokens) - 1, length + 1)  # A row of one token would have no label.
    bounds = np.append(starts, min(len(tokens), starts[-1] + length + 1))
    return Text(tokens, np.broadcast_to(True, tokens.shape), bounds, length)


def from_chats(path: Path, tokenizer: Any, length: int | None, longest_row: int) -> Text:
    """One row for each line, in which only the answers are learned. None fits the longest chat."""
    template = _Template(tokenizer)
    tokens, is_learned, bounds = array.array("i"), bytearray(), array.array("q", [0])
    try:
        file = path.open("rb")
    except OSError as error:
        raise SystemExit(f"Cannot read --text {path}: {error.strerror}. Give a file.") from None
    with file:
        for number, line in enumerate(file, 1):
            try:
                if text := line.decode("utf-8-sig").strip():
                    own_tokens, answers = template.encode(_parsed(text), length, longest_row)
                    tokens.extend(own_tokens)
                    is_learned += answers.tobytes()
                    bounds.append(len(tokens))
            except Exception as error:  # A chat template raises whatever it likes.
                raise SystemExit(f"Cannot use line {number} of --text {path}: {error}") from None
    common.require_ten_rows(len(bounds) - 1, 10, "chats")
    length = length or int(np.diff(bounds).max()) - 1
    return Text(np.asarray(tokens), np.frombuffer(is_learned, bool), np.asarray(bounds), length)


def _parsed(line: str) -> dict[str, Any]:
    try:
        chat = json.loads(line)
        has_text = all(
            isinstance(x.get("content"), str) or x["tool_calls"] for x in chat["messages"]
        )
        roles = [x["role"] for x in chat["messages"]]
    except (ValueError, LookupError, TypeError, AttributeError):
        has_text = False
    if not has_text:
        raise ValueError(f"it is no chat. Each line must be JSON like {_EXAMPLE}.")
    if "assistant" not in roles or roles[0] == "assistant":
        raise ValueError(
            'it needs a message of the role "assistant", and another before the first.'
        )
    return chat


class _Template:
    """A model's chat template, and where in its text the answers lie."""

    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise SystemExit(
                "--model has no chat template. Give its Instruct version, or plain --text."
            )
        self._tokenizer = tokenizer
        probe = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "ANSWER"}]
        self._end_of_answer = self._render(probe).rpartition("ANSWER")[2].strip()
        if not self._end_of_answer:
            raise SystemExit("The chat template of --model does not mark the end of an answer.")

    def encode(
        self, chat: dict[str, Any], length: int | None, longest_row: int
    ) -> tuple[list[int], np.ndarray]:
        """The tokens, and for each whether it belongs to an answer or to the mark that ends one."""
        messages, tools = chat["messages"], chat.get("tools")
        text = self._render(messages, tools)
        found = self._tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        if (needed := len(found.input_ids) - 1) > (length or longest_row):
            remedy = "Leave --length out" if needed <= longest_row else "Shorten it"
            raise ValueError(
                f"it has {needed} tokens, and a row {length or longest_row}. {remedy}."
            )
        (starts, ends), is_answer = np.transpose(found.offset_mapping), np.zeros(needed + 1, bool)
        for before in (messages[:i] for i, x in enumerate(messages) if x["role"] == "assistant"):
            # An answer starts where the prompt for it would end.
            prompt = self._render(before, tools, add_generation_prompt=True)
            start = len(os.path.commonprefix([prompt, text]))  # noqa: RUF071
            if start < len(prompt) and not text.startswith(self._render(before, tools)):
                raise ValueError(
                    "the chat template rewrites its earlier turns. Keep only one answer."
                )
            end = text.index(self._end_of_answer, start) + len(self._end_of_answer)
            is_answer |= (ends > start) & (starts < end)
        return found.input_ids, is_answer

    def _render(self, messages: list[Any], tools: Any = None, **options: bool) -> str:
        return self._tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, **options)
