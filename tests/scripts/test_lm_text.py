"""The language-model example's sequences from a plain text, and the tokenizer that it exports."""

import json

import numpy as np
import pytest
import transformers
from tokenizers import (
    pre_tokenizers,
)

import finetune_lm
import lm_runs
import tiny_llama
from lm_runs import exported_loss, flags, gains, printed
from support import llama_files, lm_text, pretrained
from tiny_tokenizer import TEMPLATE, TEXT, TOKENIZER, chat, make_tokenizer


@pytest.mark.parametrize("is_byte_level", [True, False])
def test_tokenizing_in_pieces_gives_the_tokens_of_the_whole(is_byte_level, monkeypatch):
    tokenizer = make_tokenizer(is_byte_level)
    monkeypatch.setattr(pretrained, "_PIECE", 500)
    assert pretrained.tokenize(TEXT, tokenizer).tolist() == tokenizer.encode(TEXT)


@pytest.mark.parametrize("adds_bos", [True, False])
def test_rows_hold_the_whole_text_with_the_marks_that_the_model_was_trained_with(adds_bos):
    text = lm_text.from_plain_text(TEXT, make_tokenizer(adds_bos=adds_bos), 63)
    batch = text.sequences(range(len(text.training) + len(text.held_out(10**6).tokens)))
    assert (batch.tokens[:, 0] == 0).all() if adds_bos else not (batch.tokens[:, 0] == 0).any()
    rows = [[x[0], *y[w > 0]] for x, y, w in zip(*batch, strict=True)]
    assert TOKENIZER.decode([x for row in rows for x in row[adds_bos:]]) == TEXT + "</s>"


def test_each_row_comes_once_an_epoch_in_a_new_order():
    text = lm_text.Text(np.arange(200), np.ones(200, bool), np.arange(0, 201, 2), 1)
    seen = np.concatenate([text.batch(0, step, 4).tokens[:, 0] // 2 for step in range(1, 46)])
    assert sorted(seen[:90]) == sorted(seen[90:]) == [x for x in range(100) if x % 10 != 9]
    assert (seen[:90] != seen[90:]).mean() > 0.9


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


def test_a_bos_that_only_the_config_asks_for_is_added_and_exported(tmp_path):
    model = tiny_llama.write(tmp_path / "model")
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<unk>",
        "add_bos_token": True,
    }
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "text").write_text(lm_runs.TEXT, encoding="utf-8")
    args, source, text = lm_runs.inputs(flags(tmp_path, tmp_path))
    assert (text.batch(0, 1, 8).tokens[:, 0] == 0).all()
    source.export(tmp_path / "export", {}, np.float32)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "export").encode("cat") == [0, 2]
    of_an_older_run = finetune_lm.Reading.of(None)._replace(follows_add_bos_token=False)
    assert (finetune_lm.read_inputs(args, of_an_older_run)[1].batch(0, 1, 8).tokens != 0).all()


def test_the_export_names_its_special_tokens_as_transformers_4_does(tmp_path):
    model, tokenizer = tiny_llama.write(tmp_path / "model", vocab_size=401), make_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<turn>"]})
    tokenizer.save_pretrained(model)
    llama_files.Source(str(model)).export(tmp_path / "export", {}, np.float32)
    config = json.loads((tmp_path / "export/tokenizer_config.json").read_bytes())
    assert (
        config["additional_special_tokens"] == ["<turn>"] and "extra_special_tokens" not in config
    )
    assert "token_type_ids" not in config["model_input_names"]
    assert (
        "<turn>"
        in transformers.AutoTokenizer.from_pretrained(tmp_path / "export").all_special_tokens
    )


@pytest.mark.parametrize("has_generation_config", [False, True])
def test_the_export_of_a_base_model_stops_at_the_end_of_an_answer(has_generation_config, tmp_path):
    model, tokenizer = (
        tiny_llama.write(tmp_path / "model", vocab_size=401, eos_token_id=1),
        make_tokenizer(),
    )
    tokenizer.add_tokens(["<|end|>"], special_tokens=True)
    tokenizer.chat_template = TEMPLATE.replace("</s>", "<|end|>")
    tokenizer.save_pretrained(model)
    if has_generation_config:
        (model / "generation_config.json").write_text('{"eos_token_id": 1, "max_length": 7}')
    (tmp_path / "chats.jsonl").write_text(f"{chat('a', 'b')}\n" * 10)
    options = "--text", tmp_path / "chats.jsonl", "--length", 32
    args, source, text = lm_runs.inputs(flags(tmp_path, tmp_path, *options))
    finetune_lm.export(
        args, source, text, finetune_lm.load_model(args, source, "bfloat16", lm_runs.mesh())
    )
    generation = transformers.GenerationConfig.from_pretrained(model)
    assert (
        generation.eos_token_id == [1, 400]
        and (generation.max_length == 7) == has_generation_config
    )
