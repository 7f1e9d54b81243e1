"""The language-model example's rows, from a plain text and from chats."""

import json

import numpy as np
import pytest
import transformers
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

import tiny_llama
from lm_runs import exported_loss, flags, gains, printed
from support import common, llama_files, lm_text, pretrained

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content | trim }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
TEXT = common.read_text(None)[:20_000] + " déjà vu, 你好" * 20


def make_tokenizer(is_byte_level=True, adds_bos=False):
    core, alphabet = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
    if is_byte_level:
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder = decoders.ByteLevel()
    else:  # As Llama 2's, it puts a space before the text.
        core.normalizer = normalizers.Prepend(" ")
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    options = {
        "special_tokens": ["<s>", "</s>"],
        "initial_alphabet": alphabet,
        "show_progress": False,
    }
    core.train_from_iterator([TEXT], trainers.BpeTrainer(vocab_size=400, **options))
    if adds_bos:
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    marks = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **marks)


TOKENIZER = make_tokenizer()


def chat(*turns):
    roles = ["user", "assistant"] * len(turns)
    messages = [{"role": role, "content": x} for role, x in zip(roles, turns, strict=False)]
    return json.dumps({"messages": messages}, ensure_ascii=False)


def read(folder, data, length=None, tokenizer=TOKENIZER):
    (path := folder / "chats.jsonl").write_bytes(data.encode() if isinstance(data, str) else data)
    return lm_text.from_chats(path, tokenizer, length, 64)


def learned(text, row):
    batch = text.rows([row])
    return TOKENIZER.decode(batch.labels[batch.weights > 0])


@pytest.mark.parametrize("is_byte_level", [True, False])
def test_tokenizing_in_pieces_gives_the_tokens_of_the_whole(is_byte_level, monkeypatch):
    tokenizer = make_tokenizer(is_byte_level)
    monkeypatch.setattr(pretrained, "_PIECE", 500)
    assert pretrained.tokenize(TEXT, tokenizer).tolist() == tokenizer.encode(TEXT)


@pytest.mark.parametrize("adds_bos", [True, False])
def test_rows_hold_the_whole_text_with_the_marks_that_the_model_was_trained_with(adds_bos):
    text = lm_text.from_plain_text(TEXT, make_tokenizer(adds_bos=adds_bos), 63)
    batch = text.rows(range(len(text.training) + len(text.held_out(10**6).tokens)))
    assert (batch.tokens[:, 0] == 0).all() if adds_bos else not (batch.tokens[:, 0] == 0).any()
    rows = [[x[0], *y[w > 0]] for x, y, w in zip(*batch, strict=True)]
    assert TOKENIZER.decode([x for row in rows for x in row[adds_bos:]]) == TEXT + "</s>"


def test_each_row_comes_once_an_epoch_in_a_new_order():
    text = lm_text.Text(np.arange(200), np.ones(200, bool), np.arange(0, 201, 2), 1)
    seen = np.concatenate([text.batch(0, step, 4).tokens[:, 0] // 2 for step in range(1, 46)])
    assert sorted(seen[:90]) == sorted(seen[90:]) == [x for x in range(100) if x % 10 != 9]
    assert (seen[:90] != seen[90:]).mean() > 0.9


def test_only_the_answers_and_their_ends_are_learned_each_token_alike(tmp_path):
    lines = [chat("Hi", " Hi ", "More?", "déjà vu"), *[chat("Hi", "Yes")] * 9]
    text = read(tmp_path, "\ufeff" + "\r\n\r\n".join(lines))
    assert [learned(text, row) for row in (0, 1)] == ["Hi</s>déjà vu</s>", "Yes</s>"]
    batch = text.rows([0, 1])
    assert TOKENIZER.decode(batch.tokens[0]).startswith(
        "<s>user\nHi</s>\n<s>assistant\nHi</s>\n<s>"
    )
    assert len(set(batch.weights.flat)) == 2 and batch.weights.sum() == pytest.approx(2)


def test_a_template_may_add_to_the_last_answer_alone_as_qwen3s_does(tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = TEMPLATE.replace(
        "{{ m.c", "{{ '[think]' if loop.last and m.role == 'assistant' }}{{ m.c"
    )
    text = read(tmp_path, f"{chat('a', 'b', 'c', 'd')}\n" * 10, tokenizer=tokenizer)
    assert learned(text, 0) == "b</s>[think]d</s>"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"messages": [', "it is no chat"),
        (b'{"text": "Hi"}', "it is no chat"),
        (b'{"messages": [{"role": "user"}]}', "it is no chat"),
        (b"[1]", "it is no chat"),
        (chat("Hi").encode(), 'needs a message of the role "assistant"'),
        (chat("é", "Hi").encode("latin-1"), "utf-8"),
        (chat("Hi", "word " * 99).encode(), r"it has \d+ tokens, and a row 64. Shorten it"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    with pytest.raises(SystemExit, match=f"line 3 of --text .*{message}"):
        read(tmp_path, f"{chat('a', 'b')}\n\n".encode() + line)


def test_other_mistakes_with_chats(tmp_path):
    with pytest.raises(SystemExit, match=r"line 1 .* a row 4. Leave --length out"):
        read(tmp_path, chat("a", "b"), length=4)
    with pytest.raises(SystemExit, match="too short: it has 1 chats"):
        read(tmp_path, chat("a", "b"))
    plain = make_tokenizer()
    plain.chat_template = None
    with pytest.raises(SystemExit, match="no chat template"):
        read(tmp_path, chat("a", "b"), tokenizer=plain)


def test_a_token_that_only_the_tokenizers_config_adds_is_one_token(tmp_path):
    model = tiny_llama.write(tmp_path / "model")
    added = {"8": {"content": "<|turn|>", "special": True}}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "added_tokens_decoder": added}
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = llama_files.Source(str(model)).tokenizer
    assert pretrained.tokenize("the cat <|turn|> sat", tokenizer).tolist() == [1, 2, 8, 3]


def test_the_rules_in_tokenizer_json_hold_whatever_class_it_names_and_reach_the_export(tmp_path):
    """As SmolLM2's, this one splits digits off first."""
    model, tokenizer = tiny_llama.write(tmp_path / "model", vocab_size=400), make_tokenizer()
    core = tokenizer.backend_tokenizer
    core.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), core.pre_tokenizer])
    core.save(str(model / "tokenizer.json"))
    (model / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    source, wanted = llama_files.Source(str(model)), tokenizer.encode("    2 and 10")
    source.export(tmp_path / "export", {}, np.float32)
    assert source.tokenizer.encode("    2 and 10") == wanted != TOKENIZER.encode("    2 and 10")
    assert (
        transformers.AutoTokenizer.from_pretrained(tmp_path / "export").encode("    2 and 10")
        == wanted
    )
    assert "PreTrainedTokenizerFast" in (tmp_path / "export/tokenizer_config.json").read_text()


def test_chats_train_and_a_byte_level_tokenizer_keeps_its_spaces_and_its_template(tmp_path):
    model = tiny_llama.write(tmp_path / "model", vocab_size=400)
    TOKENIZER.save_pretrained(model)
    settings = json.loads((model / "tokenizer_config.json").read_text())
    settings["tokenizer_class"] = "LlamaTokenizerFast"  # As DeepSeek's, though it is byte-level.
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "chats.jsonl").write_text(f"{chat('Hi', 'the value')}\n" * 10 + chat("a", "b"))
    arguments = flags(
        tmp_path, tmp_path / "run", "--text", tmp_path / "chats.jsonl", "--length", 32
    )
    output = printed([*arguments, "--learning-rate", "1e-2", "--layerwise"])
    assert gains(output)["3-byte"] > 3
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/model")
    assert exported.decode(exported.encode("the  value is")) == "the  value is"
    assert exported.chat_template == TEMPLATE
    parity = pytest.importorskip(
        "benchmarks.accuracy.lm_parity", reason='Needs `pip install ".[parity]"`.'
    )
    found = parity.compare([*arguments, "--model", str(tmp_path / "run/model")])
    assert found["their loss"] == pytest.approx(exported_loss(output), abs=1e-4)
