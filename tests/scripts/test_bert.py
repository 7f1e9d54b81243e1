"""The BERT example on a tiny model, without a network."""

import dataclasses
import functools
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
import transformers

import train_bert
from benchmarks.accuracy import bert_drift
from compute import (
    assert_compiles_for_a_t4,
    assert_compiles_for_an_h100,
    default_on_a_t4,
    dtypes_of_products,
)
from helpers import assert_close, assert_same_bits, contents
from support import bert, masked_text

WORDS = ["[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cat", "sat", "on", "a", "café", "mat"]
CONFIG = bert.Config(len(WORDS), 16, 2, 2, 32, 16)


def flags(folder, out, *others):
    paths = ["--model", folder / "model", "--text", folder / "text", "--out", out]
    sizes = ["--steps", 12, "--save-every", 5, "--length", 12, "--learning-rate", 0.05]
    sizes += ["--compute", "bfloat16"]  # As on an accelerator.
    return list(map(str, [*paths, *sizes, *others]))


def load(folder):
    return bert.Source(str(folder)).load()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds a model, a text, and a finished run."""
    folder, rng = tmp_path_factory.mktemp("bert"), np.random.default_rng(0)
    params = jax.tree.map(
        lambda x: rng.normal(0, 0.5, x.shape).astype("f"), bert.abstract(CONFIG)[1]
    )
    model = folder / "model"
    transformers.BertConfig(**dataclasses.asdict(CONFIG)).save_pretrained(model)
    vocabulary = {word: i for i, word in enumerate(WORDS)}
    transformers.BertTokenizer(vocabulary, do_lower_case=False, pad_token="[UNK]").save_pretrained(
        model
    )
    bert.Source(str(model)).save(model, params)
    (folder / "text").write_text("the cat sat on the café mat\n" * 200, encoding="utf-8")
    (folder / "short").write_text("the cat")
    train_bert.main(flags(folder, folder / "run"))
    return folder


def test_it_learns_and_exports_float32_masters_that_follow_fp32(folder, capsys):
    bert_drift.main(flags(folder, folder / "run", "--only", "3-byte"))
    rows = [line.split()[-2] for line in capsys.readouterr().out.splitlines()[-3:]]
    start, fp32, packed = map(float, rows)
    source = bert.Source(str(folder / "run/model"))
    tokenizer, exported = source.tokenizer, source.load()
    text = masked_text.MaskedText((folder / "text").read_text("utf-8"), tokenizer, 12)
    loss = train_bert.held_out_loss(bert.abstract(CONFIG)[0], exported, text.held_out(128))
    assert fp32 < 0.9 * start
    assert [loss, packed] == pytest.approx([fp32, fp32], rel=0.02)
    stored = safetensors.numpy.load_file(folder / "run/model/model.safetensors")
    words = stored["bert.embeddings.word_embeddings.weight"]
    assert words.dtype == np.float32
    assert (words.view(np.uint32) & 0xFFFF).any()
    assert (folder / "run/training.png").exists()


def step_and_arguments(compute):
    graph, shapes = bert.abstract(CONFIG, compute)
    params = jax.tree.map(lambda x: jnp.ones(x.shape, jnp.bfloat16), shapes)
    tx = train_bert.make_optimizer(train_bert.argument_parser().parse_args([]))
    batches = masked_text.Batch(*(np.zeros((2, 4, n), np.int32) for n in (12, 2, 2)))
    step = jax.jit(functools.partial(train_bert.train_step, graph, tx))
    return step, params, jax.eval_shape(tx.init, params), batches


@pytest.mark.parametrize(("compute", "wanted"), [("float32", "f32"), ("bfloat16", "bf16")])
def test_the_flag_sets_the_dtype_of_every_product(compute, wanted):
    assert dtypes_of_products(*step_and_arguments(compute)) == {wanted}


def test_the_step_compiles_for_an_h100(h100):
    assert_compiles_for_an_h100(*step_and_arguments("bfloat16"))


def test_the_default_step_compiles_for_a_t4(h100):
    assert_compiles_for_a_t4(*step_and_arguments(default_on_a_t4()))


def test_the_tables_gradients_add_up_over_thousands_of_tokens(folder):
    params = optax.tree.cast(load(folder / "model"), jnp.bfloat16)
    batch = masked_text.Batch(*(np.full((2048, n), 1) for n in (4, 1, 1)))
    found, wanted = (
        jax.jit(jax.grad(functools.partial(train_bert.loss_of, bert.abstract(CONFIG, x)[0])))(
            params, batch
        )
        for x in ("bfloat16", "float32")
    )
    for table in ("words", "positions", "types"):
        assert_close(found[table], wanted[table], 0.1)


def test_the_exports_files_have_one_mode(folder):
    assert len({path.stat().st_mode for path in (folder / "run/model").iterdir()}) == 1


def test_transformers_reads_the_exports_config_and_tokenizer(folder):
    config = transformers.AutoConfig.from_pretrained(folder / "run/model")
    assert (config.model_type, config.hidden_size, config.vocab_size) == ("bert", 16, len(WORDS))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "run/model")
    wanted = [WORDS.index(word) for word in ("[UNK]", "café", "[MASK]")]  # It is a cased model.
    assert tokenizer.encode("The café [MASK]", add_special_tokens=False) == wanted
    assert (tokenizer.mask_token_id, len(tokenizer)) == (WORDS.index("[MASK]"), len(WORDS))


def test_an_interrupted_run_resumes_bit_for_bit(folder, tmp_path, monkeypatch, capsys):
    batch = masked_text.MaskedText.batch

    def interrupted(self, seed, step, shape):
        if step == 7:
            raise KeyboardInterrupt
        return batch(self, seed, step, shape)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(masked_text.MaskedText, "batch", interrupted)
        train_bert.main(flags(folder, tmp_path))
    train_bert.main(flags(folder, tmp_path))
    assert "Resuming after step 5" in capsys.readouterr().out
    assert_same_bits(*(load(run / "model") for run in (tmp_path, folder / "run")))


def test_gamma_and_beta_are_layer_norm_parameters(folder, tmp_path):
    path = shutil.copytree(folder / "model", tmp_path / "old") / "model.safetensors"
    stored = safetensors.numpy.load_file(path)
    renamed = {
        k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): v.copy()
        for k, v in stored.items()
    }
    safetensors.numpy.save_file(renamed, path)
    assert_same_bits(load(path.parent), load(folder / "model"))


@pytest.mark.parametrize(
    ("flag", "value", "message"),
    [
        ("--model", "{}/nowhere", "Cannot load --model"),
        ("--model", "{}", "Cannot load --model"),
        ("--model", "{}/run/model", "another configuration: model hash"),
        ("--text", "{}", "Cannot read --text"),
        ("--text", "{}/short", "too short"),
        ("--steps", "13", "another configuration: steps was 12"),
        ("--length", "17", "--length must be from 3 to 16"),
        ("--out", "{}/model", "holds other files"),
    ],
)
def test_mistakes_get_a_message_and_overwrite_nothing(folder, flag, value, message):
    before = contents(folder)
    with pytest.raises(SystemExit, match=message):
        train_bert.main(flags(folder, folder / "run", flag, value.format(folder)))
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 1}, "no place for bert.encoder.layer.1"),
        ({"hidden_size": 8}, r"is \[.*16\], not \[.*8\]"),
        ({"hidden_act": "relu"}, "hidden_act"),
    ],
)
def test_a_config_must_fit_its_weights(folder, tmp_path, change, message):
    model = shutil.copytree(folder / "model", tmp_path / "model")
    settings = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(settings | change))
    with pytest.raises(SystemExit, match=message):
        load(model)
