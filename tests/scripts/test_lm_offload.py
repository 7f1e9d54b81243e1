"""The language-model example's ways to train a model that is larger than the device."""

import re
import shutil
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from orbax.checkpoint._src.serialization import replica_slices

import finetune_lm
import tiny_llama
from benchmarks.accuracy import lm_gain
from helpers import assert_same_bits, contents
from lm_runs import TEXT, flags, metrics_of, printed, weights
from support import fitting, llama_files, pinned_pool, pretrained, resuming

OPTIONS = "--batch", 2 * jax.device_count(), "--micro-batches", 2, "--max-norm", 0.1


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds a float32 model, whose extra bits start the masters, and a run without offloading."""
    folder = tmp_path_factory.mktemp("offload")
    tiny_llama.write(folder / "model", np.float32)
    (folder / "text").write_text(TEXT, encoding="utf-8")
    printed(flags(folder, folder / "run", *OPTIONS, "--layerwise"))
    return folder


@pytest.mark.parametrize("offload", ["state", "all"])
def test_a_run_is_the_same_with_the_flag_and_resumes_across_it(offload, folder, tmp_path):
    plain = flags(folder, tmp_path, *OPTIONS, "--layerwise")
    offloaded = flags(folder, tmp_path, *OPTIONS, "--offload", offload)
    assert "Peak on the host" in printed([*offloaded, "--steps", "4"])
    assert "Resuming after step 4" in printed([*plain, "--steps", "8"])
    assert "Resuming after step 8" in printed(offloaded)
    assert metrics_of(tmp_path) == metrics_of(folder / "run")
    assert_same_bits(weights(tmp_path), weights(folder / "run"))


def start_without_weights(folder, tmp_path):
    """Runs the example on a model that has none, so that it must stop before it reads them."""
    model = shutil.copytree(folder / "model", tmp_path / "model", dirs_exist_ok=True)
    (model / "model.safetensors").unlink()
    printed(flags(folder, tmp_path / "run", *OPTIONS, "--offload", "all", "--model", model))


def test_too_little_host_memory_stops_it_early_with_remedies(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(fitting, "room_on_the_host", lambda: 1000)
    with pytest.raises(SystemExit, match=r"(?s)host's memory.*--offload state.*--mode 0-byte"):
        start_without_weights(folder, tmp_path)


def test_on_a_gpu_every_run_gets_a_pool_and_the_printed_peak_counts_it(
    folder, tmp_path, monkeypatch
):
    monkeypatch.setattr(fitting, "pinned_pool_for", lambda placed, scratch: 30 * 10**9)
    monkeypatch.setattr(fitting, "room_on_the_host", lambda: jax.device_count() * 64 * 10**9)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    for module in "trainer", "streaming", "streamed":
        monkeypatch.setattr(f"optax_lamb._layerwise.{module}.require_sound_jax", lambda: None)
    for name in pinned_pool.LIMIT, pinned_pool.AT_ONCE:
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(pinned_pool.NotSetUp, match=r"GB=28 and .*PREALLOCATE=true") as raised:
        start_without_weights(folder, tmp_path)
    for name, value in raised.value.settings.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit, match=r"has no model\.safetensors"):
        start_without_weights(folder, tmp_path)
    monkeypatch.setenv(pinned_pool.LIMIT, "64")  # That is 69 GB.
    with pytest.raises(SystemExit, match=r"(?s)not fit the host's memory.*A lower XLA_PJRT"):
        start_without_weights(folder, tmp_path)
    monkeypatch.setenv(pinned_pool.LIMIT, "27")
    with pytest.raises(SystemExit, match=r"needs 28 GiB .* allows 27"):
        pinned_pool.chosen_size(30 * 10**9)


def test_a_full_pool_is_not_blamed_on_the_disk(tmp_path, monkeypatch):
    def transfer(*args, **kwargs):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of host memory")

    monkeypatch.setattr(replica_slices, "transfer_arrays_to_host", transfer)
    with (
        pytest.raises(SystemExit, match=r"(?s)^Cannot fetch .* raise XLA_PJRT_GPU_HOST"),
        resuming.Checkpoints(tmp_path) as checkpoints,
    ):
        checkpoints.save(1, [jnp.ones(2)])


def test_a_refused_jax_gets_a_message(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 0))
    with pytest.raises(RuntimeError, match=r"Install jax 0\.11\.1"):
        start_without_weights(folder, tmp_path)


def test_it_is_refused_with_lora(folder, tmp_path):
    with pytest.raises(SystemExit, match="Leave out --offload"):
        finetune_lm.main(flags(folder, tmp_path, "--offload", "state", "--lora", 2))


def test_without_any_state_it_gains_as_float32_does_and_plain_adafactor_does_not(folder, capsys):
    runs = "--only", "0-byte", "adafactor-bf16"
    model = tiny_llama.write(folder / "bf16")
    lm_gain.main(flags(folder, folder, "--model", model, "--layerwise", "--after", 12, *runs))
    shares = dict(re.findall(r"(\S+) +12 +\S+ +(\S+)", capsys.readouterr().out))
    assert float(shares["0-byte"]) > 80 and float(shares["adafactor-bf16"]) < 20


def most_numpy_bytes(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_loading_and_exporting_hold_pieces_and_the_shards_read_back(tmp_path, monkeypatch):
    sizes = {"num_hidden_layers": 16, "hidden_size": 256, "intermediate_size": 1024}
    source = llama_files.Source(str(tiny_llama.write(tmp_path / "model", **sizes)))
    source.open_weights()
    key = "layers", "up_proj", "kernel"
    stacked, most = most_numpy_bytes(lambda: source.read(key, jnp.bfloat16))
    assert stacked.nbytes < most < 1.25 * stacked.nbytes

    loaded = {key: source.read(key, jnp.bfloat16) for key in source.shapes}
    on_host = jax.memory.Space.Host
    arrays, export = jax.device_put(loaded, on_host), tmp_path / "export"
    source.export(export, arrays, jnp.bfloat16)  # An earlier export, in a single file.
    (export / "model-notes.txt").write_text("The user's own.")
    monkeypatch.setattr(pretrained, "SHARD_BYTES", 2 * 10**6)
    _, most = most_numpy_bytes(lambda: source.export(export, arrays, jnp.bfloat16))
    assert most < 2 * pretrained.SHARD_BYTES < fitting.size_of(loaded) / 4
    names = {path.name for path in contents(export)}
    assert "model.safetensors" not in names and "model-notes.txt" in names
    exported = llama_files.Source(str(export))
    assert exported.open_weights() == source.open_weights()

    torch = pytest.importorskip("torch", reason='Needs `pip install ".[parity]"`.')
    theirs = pretrained.transformers.AutoModelForCausalLM.from_pretrained(export)
    found = theirs.model.layers[15].mlp.up_proj.weight.to(torch.float32).detach().numpy()
    np.testing.assert_array_equal(found.T, np.float32(stacked[15]))


def test_an_array_larger_than_the_usual_piece_can_be_restored():
    assert resuming.gb_on_their_way([jax.ShapeDtypeStruct((80, 8192, 28672), jnp.int16)]) == 38
    assert resuming.gb_on_their_way([jax.ShapeDtypeStruct((8,), jnp.int16)]) == 8
