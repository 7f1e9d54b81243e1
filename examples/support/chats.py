"""A file of chats as sequences of tokens, in which only the answers are learned.

Chat templates drop, move and rewrite text without a word. So each chat must pass one check: all of
its text appears in what the template renders, and what is learned is exactly its answers with their
end marks. A chat that fails is refused by its line.
"""

import array
import datetime
import functools
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from support import common
from support.lm_text import Text

Chat = dict[str, Any]  # With the keys "messages" and "tools".
_EXAMPLE = '{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", ...}]}'
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_TEXT_KEYS = ("content", "reasoning_content", "reasoning", "thinking")
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)""")
_OTHER_FORMATS = {"conversations": "ShareGPT's format", "prompt": "a prompt and its completion"}


def read(path: Path, tokenizer: Any, length: int | None, longest: int, date: datetime.date) -> Text:
    """One sequence for each chat. A `length` of None fits the longest chat."""
    template = _Template(tokenizer, date)
    tokens, is_learned, bounds = array.array("i"), bytearray(), array.array("q", [0])
    for place, entry in _entries(path):
        try:
            own_tokens, answers = template.encode(_cleaned(entry), length, longest)
        except Exception as error:  # A chat template raises whatever it likes.
            raise SystemExit(f"Cannot use {place} of --text {path}: {error}") from None
        tokens.extend(own_tokens)
        is_learned += answers.tobytes()
        bounds.append(len(tokens))
    common.require_ten_sequences(len(bounds) - 1, 10, "chats")
    arrays = np.asarray(tokens), np.frombuffer(is_learned, bool), np.asarray(bounds)
    return Text(*arrays, length or int(np.diff(bounds).max()) - 1, template.stop_token)


def _entries(path: Path) -> Iterator[tuple[str, Any]]:
    """Each value in a file of JSON Lines, or in the one array of a .json file, and where it is."""
    number = 1
    try:
        with path.open("rb") as file:
            if (
                path.suffix.lower() == ".json"
                and file.peek().lstrip(b"\xef\xbb\xbf \t\r\n")[:1] == b"["
            ):
                yield from ((f"chat {i}", x) for i, x in enumerate(json.load(file), 1))
            for number, line in enumerate(file, 1):
                if text := line.decode("utf-8-sig").strip():
                    yield f"line {number}", json.loads(text)
    except OSError as error:
        raise SystemExit(f"Cannot read --text {path}: {error.strerror}. Give a file.") from None
    except ValueError as error:
        raise SystemExit(
            f"Cannot use line {number + getattr(error, 'lineno', 1) - 1} of --text {path}: it is "
            f"not JSON in UTF-8 ({getattr(error, 'msg', error)}). A chat looks like {_EXAMPLE}."
        ) from None


def _cleaned(entry: Any) -> Chat:
    """The chat in the one form that templates expect."""
    if isinstance(entry, list) and any(isinstance(x, dict) and "messages" in x for x in entry):
        raise ValueError("it is an array. Put one chat on each line, or name the file .json.")
    if half := re.search("[\ud800-\udfff]", json.dumps(entry, ensure_ascii=False)):
        raise ValueError(f"it has the lone surrogate {half[0]!a}, which is half of a character.")
    if not isinstance(entry, dict) or not isinstance(entry.get("messages"), list):
        found = [x for key, x in _OTHER_FORMATS.items() if isinstance(entry, dict) and key in entry]
        cause = f"it is {found[0]}, with" if found else "it has"
        raise ValueError(f'{cause} no list of "messages". Convert it to {_EXAMPLE}.')
    system = [{"role": "system", "content": entry["system"]}] if entry.get("system") else []
    messages = [_cleaned_message(x) for x in system + entry["messages"]]
    if not any(map(_is_learned, messages)) or messages[0]["role"] == "assistant":
        raise ValueError(
            'it needs a message of the role "assistant" whose "weight" is not 0, and another '
            "before the first."
        )
    return {"messages": messages, "tools": _parsed_if_text(entry.get("tools")) or None}


def _cleaned_message(message: Any) -> dict[str, Any]:
    role = str(message.get("role") if isinstance(message, dict) else None)
    if role.strip().lower() not in _ROLES:
        raise ValueError(f"a message has the role {role!r}. Use one of {_ROLES}.")
    if message.get("weight") not in (None, 0, 1):
        raise ValueError(f'a message has the "weight" {message["weight"]!r}. Use 0 or 1.')
    content, calls = message.get("content"), message.get("tool_calls")
    if isinstance(content, list) and all(isinstance(x, dict) and "text" in x for x in content):
        content = "".join(x["text"] for x in content)
    if not isinstance(content, str) and not (content is None and calls):
        raise ValueError(f'the "content" of a {role} message is missing, or is not only text.')
    for function in map(_function_of, calls or ()):
        function["arguments"] = _parsed_if_text(function.get("arguments") or {})
    # A template may take a key that is there, such as "tool_calls": null, for one that is set.
    message = {key: x for key, x in message.items() if x is not None and x != []}
    return message | {"role": role.strip().lower(), "content": content or ""}


def _parsed_if_text(value: Any) -> Any:
    """OpenAI's format has a tool's arguments as a string of JSON, which a template would quote."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        raise ValueError(f"its tools or their arguments are not JSON: {value!r}.") from None


def _function_of(tool_or_call: dict[str, Any]) -> dict[str, Any]:
    return tool_or_call.get("function", tool_or_call)


def _is_learned(message: dict[str, Any]) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def _map_texts(function: Callable[[int | None, str, str], Any], chat: Chat) -> Chat:
    """Replaces each text with `function(index of its message or None, description, text)`.

    Of a tool or a call, only the name is kept, since templates write the rest in many ways.
    """

    def renamed(index: int | None, what: str, tool: dict[str, Any], rest: Any) -> dict[str, Any]:
        new = {"name": function(index, what, _function_of(tool)["name"])} | rest
        return {"type": "function", "function": new} if "function" in tool else new

    messages, ids = [], dict.fromkeys(["id", "tool_call_id"], "123456789")  # As Mistral requires.
    for i, old in enumerate(chat["messages"]):
        whose = f"of message {i + 1} ({old['role']})"
        new = {k: function(i, f'the "{k}" {whose}', old[k]) for k in _TEXT_KEYS if old.get(k)}
        if calls := old.get("tool_calls"):
            what = f"a tool call {whose}"
            new["tool_calls"] = [ids | renamed(i, what, x, {"arguments": {}}) for x in calls]
        messages.append({"role": old["role"], "content": ""} | ids | new)
    blank = {"description": "", "parameters": {"type": "object", "properties": {}, "required": []}}
    tools = [renamed(None, 'one of its "tools"', x, blank) for x in chat["tools"] or ()]
    return {"messages": messages, "tools": tools or None}


def _texts_in(chat: Chat) -> list[tuple[int | None, str, str]]:
    """The arguments with which `_map_texts` calls its function."""
    found: list[Any] = []
    _map_texts(lambda *arguments: found.append(arguments), chat)
    return found


def _holds(rendered: str, text: str) -> bool:
    """Templates trim and add white space, so that does not count."""
    return text in rendered or "".join(text.split()) in "".join(rendered.split())


class _Template:
    """A model's chat template, and where in its text the answers lie.

    Attributes:
        stop_token: The special token that ends an answer, or None if the end mark is plain text.
    """

    def __init__(self, tokenizer: Any, date: datetime.date) -> None:
        if not tokenizer.chat_template:
            raise SystemExit(
                "--model has no chat template. Give its Instruct version, or plain --text."
            )
        self._tokenizer, self._date = tokenizer, date
        self._check_form = functools.lru_cache(1024)(self._check_placeholders)
        # Some templates add more after the last answer, so the mark is what any answer ends with.
        turn = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "ANSWER"}]
        tails = [self._render(x).partition("ANSWER")[2].strip() for x in (turn, turn * 2)]
        at_end, within = (self._tokenized(tail) for tail in tails)
        mark = os.path.commonprefix([at_end.input_ids, within.input_ids])  # noqa: RUF071
        mark = mark or at_end.input_ids
        self._end_mark = tails[0][: at_end.offset_mapping[len(mark) - 1][1]].strip() if mark else ""
        if not self._end_mark:
            raise SystemExit("The chat template of --model does not mark the end of an answer.")
        self.stop_token = next((x for x in mark if x in tokenizer.added_tokens_decoder), None)

    def encode(self, chat: Chat, length: int | None, longest: int) -> tuple[list[int], np.ndarray]:
        """The tokens, and for each whether it belongs to an answer or to the mark that ends one."""
        # A short text may appear in the result by chance, but a placeholder cannot.
        placeholders = (f"TEXT{number}HERE" for number in itertools.count())
        self._check_form(json.dumps(_map_texts(lambda *_: next(placeholders), chat)))
        text = self._render(chat["messages"], chat["tools"])
        found = self._tokenized(text)
        if (needed := len(found.input_ids) - 1) > (length or longest):
            remedy = "Leave --length out" if needed <= longest else "Shorten it"
            raise ValueError(
                f"it has {needed} tokens, and a sequence {length or longest}. {remedy}."
            )
        (starts, ends), is_learned = np.transpose(found.offset_mapping), np.zeros(needed + 1, bool)
        for index, span in self._checked_answers(chat, text).items():
            if _is_learned(chat["messages"][index]):
                is_learned |= (ends > span.start) & (starts < span.stop)
        return found.input_ids, is_learned

    def _check_placeholders(self, chat_as_json: str) -> None:
        """Chats of one form have the same placeholders, so `_check_form` does this once for all."""
        chat = json.loads(chat_as_json)
        text = self._render(chat["messages"], chat["tools"])
        for index, span in self._checked_answers(chat, text).items():
            for owner, what, placeholder in _texts_in(chat):
                if owner != index and placeholder in text[span]:
                    raise ValueError(
                        f"the chat template does not mark the end of message {index + 1}, so "
                        f"{what} would be learned with it. Keep only one answer."
                    )

    def _checked_answers(self, chat: Chat, text: str) -> dict[int, slice]:
        """Where in the rendered `text` each answer lies, by the index of its message."""
        texts = _texts_in(chat)
        for _, what, own in texts:
            # Llama 3's template quotes a tool's result as JSON.
            if not _holds(text, own) and not _holds(text, json.dumps(own, ensure_ascii=False)):
                raise ValueError(
                    f"the chat template drops all or part of {what}. Remove that from the chat, "
                    "or use a model whose template keeps it."
                )
        messages = chat["messages"]
        answers = [i for i, x in enumerate(messages) if x["role"] == "assistant"]
        spans = {index: self._span_of(index, chat, text) for index in answers}
        for index, what, own in texts:
            if index in spans and not _holds(text[spans[index]], own):
                raise ValueError(f"the chat template does not keep {what} within its answer.")
        return spans

    def _span_of(self, index: int, chat: Chat, text: str) -> slice:
        """An answer starts where the prompt for it would end, and goes up to its end mark."""
        before, tools = chat["messages"][:index], chat["tools"]
        if json.dumps(self._end_mark)[1:-1] in json.dumps(chat["messages"][index]):
            raise ValueError(
                f"message {index + 1} contains {self._end_mark!r}, which would teach the model to "
                "stop there. Remove it from the answer."
            )
        prompt = self._render(before, tools, add_generation_prompt=True)
        start = len(os.path.commonprefix([prompt, text]))  # noqa: RUF071
        if start < len(prompt) and not text.startswith(self._render(before, tools)):
            raise ValueError(
                f"the chat template writes the turns before message {index + 1} in another way "
                "once that follows. Keep only one answer."
            )
        end = text.find(self._end_mark, start)
        return slice(start, len(text) if end < 0 else end + len(self._end_mark))

    def _tokenized(self, text: str) -> Any:
        options = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
        return self._tokenizer(text, **options)

    def _render(self, messages: list[Any], tools: Any = None, **options: bool) -> str:
        template = self._tokenizer.get_chat_template(None, tools)
        # A template is given only plain data, so the run's date is written into its text.
        template = _TODAY.sub(lambda call: repr(self._date.strftime(call["format"])), template)
        return self._tokenizer.apply_chat_template(
            messages, tools=tools, chat_template=template, tokenize=False, **options
        )
