"""Chats are learned rightly or refused, with templates that have the quirks of popular ones."""

import copy
import datetime
import json
import os
import shutil
import subprocess
import sys

import pytest

import finetune_lm
import tiny_llama
from helpers import assert_same_bits
from lm_runs import flags, printed, weights
from manual import ROOT
from support import chats
from tiny_tokenizer import TEMPLATE, TOKENIZER, chat

CONTENT = "{{ m.content | trim }}"
LAST_ANSWER = "loop.last and m.role == 'assistant'"
UNTHINKING = "{{ m.content.split('</think>')[-1] }}"
QUIRKS = {
    "plain": TEMPLATE,
    "strips thoughts": TEMPLATE.replace(CONTENT, UNTHINKING),
    "strips earlier thoughts": TEMPLATE.replace(
        CONTENT, f"{{% if loop.last %}}{CONTENT}{{% else %}}{UNTHINKING}{{% endif %}}"
    ),
    "writes reasoning": TEMPLATE.replace(CONTENT, "{{ m.reasoning_content }}" + CONTENT),
    "adds to the last answer": TEMPLATE.replace(
        CONTENT, f"{{{{ '[]' if {LAST_ANSWER} }}}}{CONTENT}"
    ),
    "adds at the end": TEMPLATE.replace("{% endif %}", "{% else %}</s>{% endif %}"),
    "marks only the end": TEMPLATE.replace("</s>", "").replace(
        "{% endif %}", "{% else %}</s>{% endif %}"
    ),
    "quotes tool results": TEMPLATE.replace(
        CONTENT, "{{ m.content | tojson if m.role == 'tool' else m.content }}"
    ),
    "has no system message": TEMPLATE.replace("in messages", "in messages if m.role != 'system'"),
    "counts the turns": TEMPLATE.replace("<s>{{", "<s>{{ loop.revindex }}{{"),
    "has tools": "{{ tools | tojson if tools }}"
    + TEMPLATE.replace(
        CONTENT,
        CONTENT + "{% for c in m.tool_calls %}{{ c.function.name }}"
        "{{ c.function.arguments | tojson }}{% endfor %}",
    ),
}
QUIRKS["has no tool results"] = QUIRKS["has tools"].replace(
    "in messages", "in messages if m.role != 'tool'"
)


def message(role, content, **others):
    return {"role": role, "content": content, **others}


def line(*messages, **others):
    return json.dumps({"messages": messages, **others})


USER, ANSWER, THOUGHT = message("user", "a"), message("assistant", "b"), "<think>why</think>b"
CALL = {"type": "function", "function": {"name": "add", "arguments": '{"x": 1}'}}
CALLING = message("assistant", None, tool_calls=[CALL])


def read(folder, data, quirk="plain", length=None, name="chats.jsonl"):
    (path := folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    tokenizer = copy.copy(TOKENIZER)
    tokenizer.chat_template = QUIRKS.get(quirk)
    return chats.read(path, tokenizer, length, 128, datetime.date(2001, 2, 3))


def learned(text, number=0):
    batch = text.sequences([number])
    return TOKENIZER.decode(batch.labels[batch.weights > 0])


def test_only_the_answers_and_their_ends_are_learned_each_token_alike(tmp_path):
    lines = [chat("Hi", " Hi ", "More?", "déjà vu"), *[chat("Hi", "Yes")] * 9]
    text = read(tmp_path, "\ufeff" + "\r\n\r\n".join(lines))
    assert [learned(text, number) for number in (0, 1)] == ["Hi</s>déjà vu</s>", "Yes</s>"]
    batch = text.sequences([0, 1])
    assert TOKENIZER.decode(batch.tokens[0]).startswith(
        "<s>user\nHi</s>\n<s>assistant\nHi</s>\n<s>"
    )
    assert len(set(batch.weights.flat)) == 2 and batch.weights.sum() == pytest.approx(2)


@pytest.mark.parametrize(
    ("quirk", "data", "wanted"),
    [
        ("adds to the last answer", chat("a", "b", "c", "d"), "b</s>[]d</s>"),
        ("adds at the end", chat("a", "b", "c", "d"), "b</s>d</s>"),
        ("marks only the end", chat("a", "b"), "b\n</s>"),
        ("strips earlier thoughts", chat("a", "x", "c", THOUGHT), f"x</s>{THOUGHT}</s>"),
        ("writes reasoning", line(USER, ANSWER | {"reasoning_content": "why"}), "whyb</s>"),
        ("plain", line(USER, message("assistant", "x", weight=0), USER, ANSWER), "b</s>"),
        ("quotes tool results", line(USER, message("tool", '"é"\n1'), ANSWER), "b</s>"),
        ("plain", chat("Is </s> a tag?", "b"), "b</s>"),
        (
            "has tools",
            line(USER, CALLING, message("tool", "2"), ANSWER, tools=[CALL]),
            'add{"x": 1}</s>b</s>',
        ),
    ],
)
def test_what_is_learned(quirk, data, wanted, tmp_path):
    assert learned(read(tmp_path, f"{data}\n" * 10, quirk)) == wanted


SYSTEM = message("system", "s")
CLEAN = line(SYSTEM, USER, ANSWER)
PARTS = [{"type": "text", "text": "b"}]
LIKE_THE_CLEAN_FILE = {
    "roles.jsonl": line(SYSTEM, message(" User ", "a"), message("Assistant", "b")),
    "system.jsonl": line(USER, ANSWER, system="s", id=7),
    "parts.jsonl": line(SYSTEM, USER, message("assistant", PARTS, tool_calls=None, weight=1)),
    "lines.json": CLEAN,
    "array.json": "\ufeff\r\n" + json.dumps([json.loads(CLEAN)] * 10, indent=2),
}


@pytest.mark.parametrize("name", LIKE_THE_CLEAN_FILE)
def test_other_spellings_train_like_the_clean_file(name, tmp_path):
    data = LIKE_THE_CLEAN_FILE[name]
    found = read(tmp_path, data if name == "array.json" else f"{data}\n" * 10, name=name)
    assert_same_bits(
        found.sequences(range(10)), read(tmp_path, f"{CLEAN}\n" * 10).sequences(range(10))
    )


@pytest.mark.parametrize(
    ("quirk", "data", "cause"),
    [
        ("plain", '{"messages": [', "not JSON"),
        ("plain", chat("é", "Hi").encode("latin-1"), "not JSON in UTF-8"),
        ("plain", '{"text": "Hi"}', 'no list of "messages"'),
        ("plain", "[1]", 'no list of "messages"'),
        ("plain", '{"conversations": []}', "ShareGPT's format"),
        ("plain", '{"prompt": "a", "completion": "b"}', "a prompt and its completion"),
        ("plain", line({"role": "user"}), '"content" of a user message is missing'),
        ("plain", line(message("user", [{"type": "image"}]), ANSWER), "is not only text"),
        ("plain", line(message("human", "a"), ANSWER), "the role 'human'"),
        ("plain", chat("Hi"), 'needs a message of the role "assistant"'),
        ("plain", line(USER, ANSWER | {"weight": 0}), '"weight" is not 0'),
        ("plain", line(USER, ANSWER | {"weight": 0.5}), "Use 0 or 1"),
        ("plain", chat("Hi", "word " * 99), r"it has \d+ tokens, and a sequence 128. Shorten it"),
        ("plain", chat("a", "<s>9</s> now 5"), "message 2 contains '</s>'"),
        ("plain", f"[{chat('a', 'b')}]", "it is an array"),
        ("plain", chat("a", "X").replace("X", r"\ud83d"), r"lone surrogate '\\ud83d'"),
        ("plain", line(USER, CALLING), "drops all or part of a tool call of message 2"),
        ("plain", line(USER, ANSWER, tools=[CALL]), 'drops all or part of one of its "tools"'),
        ("plain", line(USER, ANSWER | {"reasoning_content": "why"}), 'of the "reasoning_content"'),
        ("strips thoughts", chat("a", THOUGHT), 'drops all or part of the "content" of message 2'),
        ("strips earlier thoughts", chat("a", THOUGHT, "c", "d"), '"content" of message 2'),
        ("strips earlier thoughts", chat("a", THOUGHT, "c", THOUGHT), "message 2 .* within its"),
        ("has no system message", CLEAN, r"drops .* of message 1 \(system\)"),
        ("has no tool results", line(USER, CALLING, message("tool", "1"), ANSWER), r"3 \(tool\)"),
        ("marks only the end", chat("a", "b", "c", "d"), "does not mark the end of message 2"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(quirk, data, cause, tmp_path):
    data = data.encode() if isinstance(data, str) else data
    with pytest.raises(SystemExit, match=f"line 3 of --text .*{cause}"):
        read(tmp_path, f"{chat('a', 'b')}\n\n".encode() + data, quirk)


def test_other_mistakes_with_chats(tmp_path):
    with pytest.raises(SystemExit, match=r"line 1 .* a sequence 4. Leave --length out"):
        read(tmp_path, chat("a", "b"), length=4)
    with pytest.raises(SystemExit, match="too short: it has 1 chats"):
        read(tmp_path, chat("a", "b"))
    with pytest.raises(SystemExit, match="no chat template"):
        read(tmp_path, chat("a", "b"), quirk=None)
    with pytest.raises(SystemExit, match="in another way once that follows"):
        read(tmp_path, chat("a", "b"), "counts the turns")
    with pytest.raises(SystemExit, match=r"chat 2 of --text .* no list"):
        read(tmp_path, f"[{chat('a', 'b')}, 1]", name="chats.json")
    with pytest.raises(SystemExit, match=r"line 3 of --text .* not JSON"):
        read(tmp_path, f"[\n{chat('a', 'b')},\n,]", name="chats.json")


def flags_for_a_dated_template(folder):
    """A tiny model whose template inserts the day of the month, as one of its words."""
    sizes = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16}
    model = tiny_llama.write(folder / "model", **sizes)
    (model / "chat_template.jinja").write_text(
        "{{ 'cat' if strftime_now('%d') == '03' else 'sat' }} "
        "{% for m in messages %}on {{ m.content }} mat {% endfor %}"
        "{{ 'on' if add_generation_prompt }}"
    )
    (folder / "chats.jsonl").write_text(f"{chat('the cat', 'a cat sat')}\n" * 12)
    options = "--text", folder / "chats.jsonl", "--batch", 8, "--learning-rate", 1e-3, "--layerwise"
    return flags(folder, folder / "run", *options)


def test_a_template_that_inserts_the_date_resumes_on_another_day(tmp_path, monkeypatch):
    def run_on(day, steps):
        today = type("Date", (datetime.date,), {"today": lambda: datetime.date(2001, 2, day)})
        monkeypatch.setattr(finetune_lm, "datetime", type("Module", (), {"date": today}))
        return printed([*arguments, "--steps", str(steps)])

    arguments = flags_for_a_dated_template(tmp_path)
    run_on(3, 2)
    assert "Resuming after step 2" in run_on(4, 3)


def test_a_released_run_on_chats_resumes_with_the_date_of_its_folder(tmp_path):
    released, arguments = (
        ROOT / "tests/saved_states/lm-run-chats",
        flags_for_a_dated_template(tmp_path),
    )
    out = shutil.copytree(released, tmp_path / "run")
    os.utime(out / "settings.json", (0, datetime.datetime(2026, 12, 30, 12).timestamp()))
    assert "Resuming after step 5" in printed([*arguments, "--steps", "5"])
    assert_same_bits(weights(out), weights(released))
    assert "Resuming after step 5" in printed([*arguments, "--steps", "6"])


@pytest.fixture(scope="module")
def smollm2():
    """Its tokenizer alone. The tests' own process is kept offline."""
    fetch = (
        "from huggingface_hub import snapshot_download as get;"
        "name = 'HuggingFaceTB/SmolLM2-135M-Instruct';"
        "print(get(name, allow_patterns=['*token*', 'config.json']))"
    )
    online = os.environ | {"HF_HUB_OFFLINE": "0"}
    done = subprocess.run([sys.executable, "-c", fetch], env=online, capture_output=True, text=True)
    if done.returncode:
        pytest.skip("SmolLM2's tokenizer cannot be downloaded here.")
    return finetune_lm.Source(done.stdout.strip()).tokenizer


def test_smollm2s_own_template(smollm2, tmp_path):
    def read_as_smollm2(data):
        (path := tmp_path / "chats.jsonl").write_text(f"{data}\n" * 10, encoding="utf-8")
        return chats.read(path, smollm2, None, 512, datetime.date.today())

    text = read_as_smollm2(chat("Hi", "déjà vu", "And 12?", THOUGHT))
    batch = text.sequences([0])
    assert (
        smollm2.decode(batch.labels[batch.weights > 0]) == f"déjà vu<|im_end|>{THOUGHT}<|im_end|>"
    )
    assert smollm2.decode([text.stop_token]) == "<|im_end|>"
    with pytest.raises(SystemExit, match=r"line 1 .* drops all or part of a tool call"):
        read_as_smollm2(line(USER, CALLING | {"content": ""}))
