"""The language-model example on a tiny model, on all devices and without a network."""

import errno
import json
import os
import re
import shutil
import signal
import subprocess
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import transformers
from flax import nnx

import effort
import finetune_lm
import kept_programs
import optax_lamb
import tiny_llama
from benchmarks.accuracy import lm_gain
from compute import (
    as_if_on,
    assert_compiles_for_a_t4,
    assert_compiles_for_an_h100,
    default_on_a_t4,
    dtypes_of_products,
)
from helpers import assert_close, assert_same_bits, contents
from lm_runs import (
    TEXT,
    exported_loss,
    flags,
    gains,
    inputs,
    mesh,
    metrics_of,
    printed,
    weights,
)
from manual import ROOT
from support import common, fitting, llama, llama_files, lm_steps, resuming
from support.lora import merge_adapters

IN_CHUNKS = jax.make_user_context()  # JAX keeps the traces for each of its values apart.
OTHER_FILES = ("tokenizer.model", "additional_chat_templates/tools.jinja")
KILLED_AT_STEP_7 = """
import os, signal, sys, finetune_lm
batch = finetune_lm.Text.batch
def killing(self, seed, step, rows):
    return os.kill(os.getpid(), signal.SIGKILL) if step == 7 else batch(self, seed, step, rows)
finetune_lm.Text.batch = killing
finetune_lm.main(sys.argv[1:])
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds a model, a text, and a finished run with what it printed."""
    folder = tmp_path_factory.mktemp("lm")
    tiny_llama.write(folder / "model")
    (folder / "model/additional_chat_templates").mkdir()
    for name in OTHER_FILES:
        (folder / "model" / name).write_text(name)
    (folder / "text").write_text(TEXT, encoding="utf-8")
    (folder / "short").write_text("the cat")
    (folder / "printed").write_text(printed(flags(folder, folder / "run", "--compare")))
    return folder


@pytest.fixture(scope="module")
def parity():
    pytest.importorskip("torch", reason='Needs `pip install ".[parity]"`.')
    return pytest.importorskip("benchmarks.accuracy.lm_parity").compare


def test_the_bf16_model_gains_as_fp32_does_only_with_dither(folder, capsys):
    gain = gains((folder / "printed").read_text())
    assert gain["3-byte"] == pytest.approx(gain["optax-fp32"], rel=0.1)
    assert gain["optax-bf16"] < 0.2 * gain["optax-fp32"]
    assert (folder / "run/comparison.png").read_bytes().startswith(b"\x89PNG")
    lm_gain.main(flags(folder, folder, "--after", 12, "--only", "3-byte", "3-byte-undithered"))
    shares = dict(re.findall(r"(\S+) +12 +\S+ +(\S+)", capsys.readouterr().out))
    assert float(shares["3-byte"]) == pytest.approx(100, rel=0.1)
    assert float(shares["3-byte-undithered"]) < 50


def test_the_benchmark_compares_lamb_layer_by_layer(folder, capsys):
    options = "--optimizer", "lamb", "--learning-rate", 1e-3, "--after", 12, "--only", "12-byte"
    lm_gain.main(flags(folder, folder, *options))
    share = re.search(r"12-byte +12 +\S+ +(\S+)", capsys.readouterr().out)[1]
    assert float(share) == pytest.approx(100, rel=0.03)


def test_the_printed_sizes_are_those_of_the_arrays(folder):
    args, source, _ = inputs(flags(folder, folder))
    stepper = finetune_lm.plan_runs(args, source.config)["3-byte"]
    changing, _ = finetune_lm.start(args, source, stepper, mesh())
    output = (folder / "printed").read_text()
    for name, tree in (("Parameters", changing[0]), ("Optimizer state", changing[1]["opt_state"])):
        arrays = jax.tree.leaves(tree)
        total = sum(x.nbytes for x in arrays)
        each = sum(x.addressable_shards[0].data.nbytes for x in arrays)
        assert f"{name}: {total / 1e3:.1f} kB, with {each / 1e3:.1f} kB on each device" in output
        assert each < 1.2 * total / jax.device_count()


def test_the_export_is_bf16_with_its_tokenizer_and_config(folder):
    before, after = weights(folder), weights(folder / "run")
    assert {k: (x.shape, x.dtype) for k, x in after.items()} == {
        k: (x.shape, jnp.bfloat16) for k, x in before.items()
    }
    assert "déjà vu" in (folder / "run/model/config.json").read_text(encoding="utf-8")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "run/model")
    assert tokenizer.encode("a café") == [tiny_llama.WORDS.index(x) for x in ("a", "café")]


def test_the_export_keeps_the_other_files_and_all_have_one_mode(folder):
    export = folder / "run/model"
    assert [(export / name).read_text() for name in OTHER_FILES] == list(OTHER_FILES)
    assert {path.stat().st_mode for path in contents(export)} == {(folder / "text").stat().st_mode}


def test_transformers_gives_the_export_the_same_held_out_loss(folder, parity):
    output = (folder / "printed").read_text()
    found = parity(flags(folder, folder, "--model", folder / "run/model"))["their loss"]
    assert found == pytest.approx(float(re.search(r"3-byte: .* -> (\S+)", output)[1]), abs=1e-4)
    assert found == pytest.approx(exported_loss(output), abs=1e-4)


LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"rope_type": "llama3", "original_max_position_embeddings": 32}
VARIANTS = {
    "llama3, in shards": {"rope_scaling": LLAMA3, "tie_word_embeddings": False, "shards": 3},
    "biases, in float32": {"attention_bias": True, "mlp_bias": True, "dtype": np.float32},
    "linear": {
        "rope_scaling": {"type": "linear", "factor": 4.0},
        "rms_norm_eps": 0.1,
        "partial_rotary_factor": None,
    },
    "mistral": {"model_type": "mistral", "sliding_window": 12, "dtype": np.float16},
    "qwen2": {
        "model_type": "qwen2",
        "rope_parameters": {"rope_type": "default", "rope_theta": 7.0},
    },
    "qwen3": {"model_type": "qwen3", "head_dim": 16, "num_key_value_heads": 4},
}


@pytest.mark.parametrize("name", VARIANTS)
def test_logits_match_transformers(folder, tmp_path, parity, name):
    model = tiny_llama.write(tmp_path / "model", **VARIANTS[name])
    found = parity(flags(folder, folder, "--model", model))
    assert found["largest difference"] < 1e-5 * found["largest logit"]


@pytest.mark.parametrize(
    "options",
    [(), ("--lora", 2, "--learning-rate", 2e-3), ("--layerwise",)],
    ids=["all", "lora", "layerwise"],
)
def test_in_bf16_compute_it_trains_resumes_and_exports(folder, tmp_path, options):
    broken, whole = (
        flags(folder, tmp_path / x, "--compute", "bfloat16", "--learning-rate", 3e-4, *options)
        for x in ("broken", "whole")
    )
    output = printed(whole)
    printed([*broken, "--steps", "7"])
    assert "Resuming after step 7" in printed(broken)
    assert_same_bits(weights(tmp_path / "broken"), weights(tmp_path / "whole"))
    args, source, text = inputs(flags(folder, folder, "--model", tmp_path / "whole/model"))
    export = finetune_lm.load_model(args, source, jnp.bfloat16, mesh())
    in_float32 = float(lm_steps.held_out_loss(export, text.held_out(16)))
    assert gains(output)["3-byte"] > 0.1
    assert exported_loss(output) == pytest.approx(in_float32, abs=0.1 * gains(output)["3-byte"])


def step_and_arguments(folder, *others):
    args, source, text = inputs(flags(folder, folder, *others))
    stepper = finetune_lm.plan_runs(args, source.config)["3-byte"]
    return jax.jit(stepper.step), *stepper.shapes, text.batch(0, 1, args.batch)


@pytest.mark.parametrize(("compute", "wanted"), [("float32", "f32"), ("bfloat16", "bf16")])
def test_the_flag_sets_the_dtype_of_every_product(folder, compute, wanted):
    found = dtypes_of_products(*step_and_arguments(folder, "--compute", compute, "--lora", 2))
    assert found == {wanted}


def test_the_step_compiles_for_an_h100(folder, h100):
    assert_compiles_for_an_h100(*step_and_arguments(folder, "--compute", "bfloat16"))


def test_the_default_step_compiles_for_a_t4_which_bf16_would_not(folder, h100):
    assert_compiles_for_a_t4(*step_and_arguments(folder, "--compute", default_on_a_t4()))
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"(?i)bf16"):
        assert_compiles_for_a_t4(*step_and_arguments(folder, "--compute", "bfloat16"))


def test_a_killed_run_resumes_bit_for_bit(folder, tmp_path):
    (tmp_path / "text").write_bytes(b"\xef\xbb\xbf" + TEXT.replace("\n", "\r\n").encode())
    arguments = flags(folder, tmp_path / "run", "--text", tmp_path / "text")
    env = effort.low_in_a_new_process() | {"PYTHONPATH": os.path.dirname(finetune_lm.__file__)}
    env["JAX_NUM_CPU_DEVICES"] = str(jax.config.jax_num_cpu_devices)
    (tmp_path / "killed.py").write_text(KILLED_AT_STEP_7)
    killed = subprocess.run(kept_programs.python(tmp_path / "killed.py", *arguments), env=env)
    assert killed.returncode == -signal.SIGKILL
    assert "Resuming after step 5" in printed([*arguments, "--steps", "9"])
    assert "Resuming after step 9" in printed(arguments)
    assert_same_bits(weights(tmp_path / "run"), weights(folder / "run"))
    found, wanted = (metrics_of(x / "run") for x in (tmp_path, folder))
    assert [x["step"] for x in found] == list(range(13))
    assert [x.get("loss") for x in found] == [x.get("loss") for x in wanted]


def test_a_checkpoint_of_another_mode_is_refused(folder, tmp_path, monkeypatch):
    """The user has edited their copy of the script."""
    monkeypatch.setitem(finetune_lm.MODES, "3-byte", {"master_weights": "split"})
    with pytest.raises(SystemExit, match=r"Cannot resume .* was saved as"):
        finetune_lm.main(flags(folder, shutil.copytree(folder / "run", tmp_path / "run")))


def test_lora_trains_and_saves_only_adapters_and_exports_them_merged(folder, tmp_path):
    arguments = flags(folder, tmp_path, "--lora", 2, "--learning-rate", 2e-3)
    first, output = printed([*arguments, "--steps", "6"]), printed(arguments)
    start, end = map(float, re.search(r"loss (\S+) -> (\S+)", output).groups())
    assert "Resuming after step 6" in output
    assert gains(output)["3-byte"] > gains(first)["3-byte"] > 0.1
    assert start - exported_loss(output) == pytest.approx(start - end, rel=0.02)
    before, after = weights(folder), weights(tmp_path)
    assert {k for k in after if (after[k] != before[k]).any()} == {k for k in before if "proj" in k}
    adapters = sum(2 * sum(x.shape) for k, x in before.items() if "proj" in k)
    assert f"trains {adapters:,} of" in output
    assert f"Optimizer state: {(3 * adapters + 8) / 1e3:.1f} kB" in output


def test_merging_keeps_a_product_that_rounding_to_nearest_would_drop(folder):
    args, source, _ = inputs(flags(folder, folder, "--lora", 1))
    model = finetune_lm.load_model(args, source, jnp.bfloat16, mesh())
    up = model.layers.up_proj
    for variable, value in ((up.kernel, 1), (up.lora.lora_a, 1), (up.lora.lora_b, 2**-9)):
        variable.set_value(jnp.full_like(variable[...], value))
    assert jnp.bfloat16(1 + 2**-9) == 1
    merged = merge_adapters(model, 0).layers.up_proj.kernel[...]
    assert np.float64(merged).mean() - 1 == pytest.approx(2**-9, rel=0.1)

    # A later run's adapter must round other weights up, though it has the same seed.
    model = finetune_lm.load_model(args, source, jnp.bfloat16, mesh())
    up = model.layers.up_proj
    for variable, value in ((up.kernel, 1), (up.lora.lora_a, 2), (up.lora.lora_b, 2**-10)):
        variable.set_value(jnp.full_like(variable[...], value))
    later = merge_adapters(model, 0).layers.up_proj.kernel[...]
    assert np.mean((later > 1) & (merged > 1)) == pytest.approx(1 / 16, rel=0.3)


@pytest.mark.parametrize(
    ("is_finer", "options"), [(True, ()), (True, ("--layerwise",)), (False, ())]
)
def test_a_float32_checkpoint_starts_the_masters_unless_it_is_bf16_in_disguise(
    folder, tmp_path, is_finer, options
):
    path = tiny_llama.write(tmp_path / "model", np.float32 if is_finer else jnp.bfloat16)
    stored = {k: np.float32(x) for k, x in weights(tmp_path).items()}
    safetensors.numpy.save_file(stored, path / "model.safetensors")
    args, source, _ = inputs(flags(folder, folder, "--model", path, *options))
    stepper = finetune_lm.plan_runs(args, source.config)["3-byte"]
    changing, frozen = finetune_lm.start(args, source, stepper, mesh())
    if options:
        masters, _ = optax_lamb.master_params(changing[1], changing[0])
    else:
        model, optimizer = nnx.merge(stepper._graph, changing, frozen)
        masters = optax_lamb.master_params(optimizer.opt_state, nnx.state(model))
    error = abs(masters["norm"]["scale"][...] / stored["model.norm.weight"] - 1)
    assert error.max() <= 2**-16 if is_finer else error.mean() > 2**-11  # Or else it has dither.


@pytest.mark.parametrize(
    ("flag", "value", "message"),
    [
        ("--model", "{}/nowhere", "Cannot load --model"),
        ("--model", "{}", "Cannot load --model.*config.json"),
        ("--model", "{}/run/model", "another configuration: model hash"),
        ("--text", "{}", "Cannot read --text"),
        ("--text", "{}/short", "too short"),
        ("--mode", "2-byte", "another configuration: mode was 3-byte"),
        ("--lora", "4", "another configuration: lora was None"),
        ("--steps", "11", "has done 12 steps"),
        ("--length", "65", "--length must be at most 64"),
        ("--out", "{}/model", "holds other files"),
        ("--max-norm", "1", "another configuration: max_norm was None"),
        ("--micro-batches", "3", "--micro-batches must divide"),
        ("--decay-steps", "5", "--decay-steps must be at least --steps"),
    ],
)
def test_mistakes_get_a_message_and_overwrite_nothing(folder, flag, value, message):
    before = contents(folder)
    with pytest.raises(SystemExit, match=message):
        finetune_lm.main(flags(folder, folder / "run", flag, value.format(folder)))
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gemma"}, "model_type is 'gemma'"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2.0}}, "rope_type is 'yarn'"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "config.json is damaged.*'factor'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"vocab_size": 4}, "more tokens"),
        ({"model_type": "mistral", "sliding_window": 8}, "--length must be at most 8"),
        ({"model_type": "mistral", "sliding_window": 8, "use_sliding_window": False}, "at most 8"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
    ],
)
def test_a_model_that_it_cannot_serve_is_refused_before_its_weights_are_read(
    folder, tmp_path, change, message
):
    model = shutil.copytree(folder / "model", tmp_path / "model")
    (model / "config.json").write_text(json.dumps(tiny_llama.SETTINGS | change))
    (model / "model.safetensors").unlink()
    with pytest.raises(SystemExit, match=message):
        finetune_lm.main(flags(tmp_path, tmp_path / "run", "--text", folder / "text"))


NORM = "model.norm.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({NORM: None}, f"lack {NORM}"),
        ({NORM: np.ones(8, "f")}, rf"{NORM} is \[8\], not \[32\]"),
        ({NORM: np.ones(32, np.int8)}, "quantized"),
        ({NORM: np.full(32, np.nan, "f")}, "not finite"),
        ({"model.layers.2.mlp.up_proj.weight": np.ones(1, "f")}, "no place for model.layers.2"),
        ({"lm_head.weight": np.ones((16, 32), "f")}, "no place for lm_head"),
    ],
)
def test_weights_must_fit_their_config(tmp_path, change, message):
    model = tiny_llama.write(tmp_path / "model")
    stored = {k: x for k, x in (weights(tmp_path) | change).items() if x is not None}
    safetensors.numpy.save_file(stored, model / "model.safetensors")
    with pytest.raises(SystemExit, match=message):
        llama_files.Source(str(model)).open_weights()


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_truncated_file_is_named(tmp_path, name):
    path = tiny_llama.write(tmp_path / "model") / name
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(SystemExit, match=f"its {name} is damaged"):
        llama_files.Source(str(path.parent)).open_weights()


# The flags of each released run of 5 steps, and the held-out loss that the release had after 9.
RELEASED = {
    "3-byte": ((), 2.4673),
    "2-byte": (("--mode", "2-byte"), 2.4544),
    "0-byte": (("--mode", "0-byte", "--layerwise"), 2.4557),
    "lora": (("--mode", "2-byte", "--lora", 2), 2.9426),
}


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_run_folder_resumes(folder, tmp_path, name):
    released, (options, wanted) = ROOT / f"tests/saved_states/lm-run-{name}", RELEASED[name]
    sizes = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16}
    options += "--model", tiny_llama.write(tmp_path / "model", **sizes)
    out = shutil.copytree(released, tmp_path / "run")
    arguments = flags(folder, out, "--batch", 8, "--learning-rate", 1e-3, *options)
    assert "Resuming after step 5" in printed([*arguments, "--steps", "5"])
    if name != "lora":  # Its merge draws random bits.
        assert_same_bits(weights(out), weights(released))
    gain = gains(printed([*arguments, "--steps", "9"])).popitem()[1]
    assert gain == pytest.approx(3.0135 - wanted, rel=0.05)


def test_layerwise_ends_where_the_usual_step_does_with_every_option(folder, tmp_path):
    options = [
        "--mode",
        "12-byte",
        "--learning-rate",
        1e-3,
        "--warmup-steps",
        3,
        "--decay-steps",
        13,
    ]
    options += ["--batch", 2 * jax.device_count(), "--micro-batches", 2, "--max-norm", 0.1]
    for name, more in {"usual": [], "layerwise": ["--layerwise"]}.items():
        printed(flags(folder, tmp_path / name, *options, *more))
    usual, layerwise = (metrics_of(tmp_path / name) for name in ("usual", "layerwise"))
    assert layerwise[1] == pytest.approx(usual[1], rel=1e-3) and usual[1]["grad_norm"] > 0.1
    gain, layerwise_gain = (
        x[0]["held_out_loss"] - x[-1]["held_out_loss"] for x in (usual, layerwise)
    )
    assert gain > 0.5 and layerwise_gain == pytest.approx(gain, rel=0.01)
    cosine = (1 + np.cos(np.pi * np.arange(9) / 10)) / 2
    assert [1e3 * x["learning_rate"] for x in usual[1:]] == pytest.approx(
        [0.25, 0.5, 0.75, *cosine], rel=1e-4
    )


def test_long_rows_go_in_chunks_with_the_same_loss_and_gradients(folder, monkeypatch):
    args, source, text = inputs(flags(folder, folder, "--length", 13))
    model = finetune_lm.load_model(args, source, jnp.float32, mesh())

    def loss_and_gradients():
        step = jax.jit(jax.value_and_grad(lambda model, batch: lm_steps.loss_of(model, batch)))
        program = step.lower(model, batch := text.batch(0, 1, 2))
        return program.as_text().count("stablehlo.while"), program.compile()(model, batch)

    loops, wanted = loss_and_gradients()
    monkeypatch.setattr(llama, "QUERIES_AT_A_TIME", 4)
    monkeypatch.setattr(llama, "LOGITS_AT_A_TIME", 150)
    with IN_CHUNKS(True):
        more_loops, found = loss_and_gradients()
    assert more_loops >= loops + 4
    assert_close(found, wanted, 1e-4)


def test_a_step_that_cannot_fit_stops_before_the_weights_are_read(
    folder, tmp_path, monkeypatch, capsys
):
    model = shutil.copytree(folder / "model", tmp_path / "model")
    (model / "model.safetensors").unlink()
    monkeypatch.setattr(fitting, "room_on_each_device", lambda: 1000)
    with pytest.raises(SystemExit, match=r"(?s)does not fit.*--layerwise.*--mode 2-byte.*--length"):
        finetune_lm.main(flags(folder, tmp_path / "run", "--model", model))
    assert re.search(r"Peak of the run: \S+ kB .* of 1.0 kB", capsys.readouterr().out)


def test_on_an_accelerator_the_room_is_its_allocators_limit(monkeypatch):
    device = mock.Mock(memory_stats=lambda: {"bytes_limit": 123})
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    assert fitting.room_on_each_device() == 123


def test_a_finished_model_without_checkpoints_is_not_overwritten(folder, tmp_path):
    shutil.rmtree((out := shutil.copytree(folder / "run", tmp_path / "run")) / "checkpoints/3-byte")
    before = contents(out)
    with pytest.raises(SystemExit, match="holds a trained model, and no checkpoint"):
        finetune_lm.main(flags(folder, out, "--steps", 1))
    assert contents(out) == before


def test_after_a_nan_before_the_first_checkpoint_a_lower_rate_runs(folder, tmp_path):
    with pytest.raises(SystemExit, match=r"not finite at step .*\. Lower --learning-rate\.$"):
        finetune_lm.main(flags(folder, tmp_path, "--learning-rate", 1e38))
    printed(flags(folder, tmp_path))
    assert_same_bits(weights(tmp_path), weights(folder / "run"))


def test_a_nan_gradient_is_not_called_a_loss(folder, tmp_path, monkeypatch):
    loss_of = lm_steps.loss_of

    def with_nan_gradient(model, batch):
        return loss_of(model, batch) + jnp.sqrt(0 * model.norm.scale[...].sum())

    monkeypatch.setattr(lm_steps, "loss_of", with_nan_gradient)
    with IN_CHUNKS("nan"), pytest.raises(SystemExit, match="The gradient is not finite at step 1"):
        finetune_lm.main(flags(folder, tmp_path))


@pytest.mark.parametrize(
    ("version", "variables", "advice"),
    [
        ((0, 11, 0), {}, ["XLA_CLIENT_MEM_FRACTION"]),
        ((0, 12, 1), {}, []),
        ((0, 12, 1), {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}, ["XLA_CLIENT_MEM_FRACTION"]),
        ((0, 12, 1), {"XLA_PYTHON_CLIENT_MEM_FRACTION": ".5"}, ["XLA_PYTHON_CLIENT_MEM_FRACTION"]),
    ],
)
def test_a_larger_fraction_of_the_gpu_is_advised_only_where_it_helps(version, variables, advice):
    args, stepper = finetune_lm.argument_parser().parse_args([]), mock.Mock(has_masters=True)
    with (
        as_if_on("gpu", "7.5"),
        mock.patch.object(jax, "__version_info__", version),
        mock.patch.dict(os.environ, variables, clear=True),
    ):
        remedies = " ".join(x for x, helps in fitting._remedies(args, stepper).items() if helps)
    assert re.findall(r"XLA_\w+", remedies) == advice and "bfloat16" not in remedies


def full_disk(path, *_, **__):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_disk_that_fills_while_the_settings_are_written_spoils_nothing(tmp_path, monkeypatch):
    settings = {"model hash": "0"}
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="No space left"):
        patch.setattr(common, "write_json", lambda path, _: full_disk(path.write_text('{"mo')))
        resuming.claim_folder(tmp_path, settings, tmp_path / "checkpoints")
    resuming.claim_folder(tmp_path, settings, tmp_path / "checkpoints")
    assert [json.loads(x) for x in contents(tmp_path).values()] == [settings]


@pytest.mark.parametrize(
    ("target", "fault", "message"),
    [
        ("tempfile.TemporaryFile", mock.Mock(side_effect=PermissionError("no")), "Cannot write to"),
        ("shutil.disk_usage", lambda _: mock.Mock(free=10), r"too full .* Free \S+ kB"),
    ],
    ids=["read-only", "full"],
)
def test_a_folder_that_cannot_take_the_run_is_refused_before_it_starts(
    folder, tmp_path, monkeypatch, capsys, target, fault, message
):
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=message):
        patch.setattr(target, fault)
        finetune_lm.main(flags(folder, tmp_path))
    assert not capsys.readouterr().out and not contents(tmp_path)


def test_a_failed_export_leaves_the_last_one_whole(folder, tmp_path, monkeypatch):
    source = llama_files.Source(
        str(export := shutil.copytree(folder / "run/model", tmp_path / "model"))
    )
    before = contents(export)
    monkeypatch.setattr(safetensors.numpy, "save_file", full_disk)
    with pytest.raises(SystemExit, match=r"Cannot write to .*No space left"):
        source.export(export, {}, jnp.bfloat16)
    assert contents(export) == before


@pytest.mark.parametrize("pattern", ["_METADATA", "manifest.ocdbt", "d/*"])
def test_a_truncated_checkpoint_gets_a_message(tmp_path, pattern):
    with resuming.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, {"w": jnp.arange(1000.0)})
    for path in tmp_path.rglob(pattern):
        path.write_bytes(path.read_bytes()[:20])
    with (
        pytest.raises(SystemExit, match="Cannot resume from"),
        resuming.Checkpoints(tmp_path) as checkpoints,
    ):
        checkpoints.restore({"w": jnp.zeros(1000)})


def test_a_second_run_on_a_folder_is_refused_before_the_firsts_checkpoint(folder, tmp_path):
    (other := tmp_path / "other").write_text(TEXT.replace("cat", "mat"), encoding="utf-8")
    out, train, refusals = tmp_path / "run", finetune_lm.train, []

    def with_a_second_run(*arguments):
        with pytest.raises(SystemExit, match="Another run is using --out") as refusal:
            finetune_lm.main(flags(folder, out, "--text", other))
        refusals.append(refusal)
        return train(*arguments)

    with mock.patch.object(finetune_lm, "train", with_a_second_run):
        printed(flags(folder, out))
    assert refusals and not (out / "run.lock").exists()
    assert_same_bits(weights(out), weights(folder / "run"))
