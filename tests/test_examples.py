import math
import re

import jax
import numpy as np
import pytest
from flax import nnx

import common
import large_batch
import optax_lamb
import train_fp16_sgd
import train_transformer
from helpers import needs_muon_axes

TEXT = "Déjà vu: $5 for a naïve café.\n\nAnother paragraph follows it.\n" * 40


@pytest.fixture(autouse=True)
def one_layer(monkeypatch):
    """It has fewer leaves to compile."""
    monkeypatch.setattr(train_transformer, "LAYERS", 1)


def test_bf16_training_follows_fp32_only_with_a_master(tmp_path, capsys):
    train_transformer.main(["--compare", "--steps", "150", "--out", str(tmp_path)])
    train_transformer.main(["--mode", "no-master", "--steps", "150"])
    found = re.findall(r"(\S+): held-out loss \S+ -> (\S+)", capsys.readouterr().out)
    loss = {mode: float(end) for mode, end in found}
    assert loss["bf16"] == pytest.approx(loss["optax-fp32"], rel=0.01)
    assert min(loss["no-master"], loss["optax-bf16"]) > 1.05 * loss["optax-fp32"]
    assert (tmp_path / "comparison.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("mode", "optimizer"),
    [("fp16", "lamb"), ("2-byte", "adamw"), pytest.param("3-byte", "muon", marks=needs_muon_axes)],
)
def test_other_modes_learn_the_users_text(mode, optimizer):
    curve = train_transformer.train(TEXT, mode, steps=40, rate=0.01, optimizer=optimizer)
    assert curve[40] < 0.7 * curve[0]
    dtype = train_transformer.MODES[mode][0]
    params = nnx.state(nnx.eval_shape(lambda: train_transformer.Transformer(9, 64, dtype, 0)))
    optax_lamb.check_precision(train_transformer.make_optimizer(mode, 40, 0.01, optimizer), params)


@needs_muon_axes
def test_muon_takes_the_blocks_kernels_as_matrices_and_only_its_own_modes(capsys):
    params = nnx.state(nnx.eval_shape(lambda: train_transformer.Transformer(9, 64, "float32", 0)))
    axes = jax.tree.structure(params).flatten_up_to(train_transformer.muon_axes(params))
    matrices = [
        tuple(math.prod(leaf.shape[a] for a in side) for side in x)
        for leaf, x in zip(jax.tree.leaves(params), axes, strict=True)
        if x
    ]
    assert matrices == [*[(64, 64)] * 4, (256, 64), (64, 256)]
    with pytest.raises(SystemExit):
        train_transformer.main(["--optimizer", "muon", "--mode", "5-byte"])
    assert "muon has no --mode 5-byte" in capsys.readouterr().err


def test_a_windows_file_reads_like_a_clean_one(tmp_path):
    path = tmp_path / "text"
    path.write_bytes(b"\xef\xbb\xbf" + TEXT.replace("\n", "\r\n").encode())
    assert common.read_text(path) == TEXT


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "Cannot read"), (b" \n", "is empty"), (b"caf\xe9", "not UTF-8"), (b"abc", "too short")],
)
def test_a_bad_text_gets_a_clear_message(content, message, tmp_path):
    path = tmp_path / "text"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        train_transformer.main(["--text", str(path)])


def test_fp16_sgd_recovers_from_overflow_and_matches_fp32(capsys):
    train_fp16_sgd.main([])
    found = re.findall(r"accuracy (\S+)%.* (\d+) steps skipped", capsys.readouterr().out)
    (fp16, skipped), (fp32, _) = np.array(found, float)
    assert 0 < skipped < 20
    assert fp32 > 95
    assert abs(fp16 - fp32) <= 1


def test_large_batch_writes_its_table_and_plot(tmp_path, monkeypatch):
    monkeypatch.setattr(large_batch, "BATCHES", (256, 1024))
    monkeypatch.setattr(large_batch, "REACH", 1)
    large_batch.main(["--epochs", "2", "--seeds", "1", "--out", str(tmp_path)])
    scores = re.findall(r"\| (\S+) \(", (tmp_path / "large_batch.md").read_text())
    assert len(scores) == 6
    assert min(map(float, scores[::2])) > 70
    assert (tmp_path / "large_batch.png").exists()
