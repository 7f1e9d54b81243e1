"""Reads and writes the Hugging Face checkpoints of the models that `llama.py` can compute."""

import contextlib
import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors
from flax import nnx
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

import common
from llama import Config, Llama, RopeScaling

Key = tuple[Any, ...]  # The path of a parameter in the model.
MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
_ATTENTION, _MLP = ("q_proj", "k_proj", "v_proj", "o_proj"), ("gate_proj", "up_proj", "down_proj")
# The files that an export takes over unchanged.
_COPIED: tuple[str, ...] = (
    "*token*.json",
    "generation_config.json",
    "vocab.json",
    "merges.txt",
    "*.jinja",
)
_COPIED += ("*.model", "*.model.v*", "*.tiktoken", "additional_chat_templates/*")


class Source:
    """A checkpoint in a folder, or by name on Hugging Face. The weights wait for `open_weights`."""

    def __init__(self, model: str) -> None:
        self._model = model
        with self._explained():
            self._folder = self._fetch("config.json", *_COPIED)
            self._settings = self._parsed("config.json", _read_json)
            self.config = _config(self._settings)
            self.tokenizer = self._parsed("tokenizer.json", Tokenizer.from_file)
            if max(self.tokenizer.get_vocab().values()) >= self.config.vocab_size:
                raise ValueError("its tokenizer.json has more tokens than its config.json")
            model_shapes = nnx.eval_shape(lambda: Llama(self.config, None, float, nnx.Rngs(0)))
            self._shapes = {k: x.shape for k, x in nnx.to_flat_state(nnx.state(model_shapes))}

    def open_weights(self) -> str:
        """Fetches the weights and checks them against the config. Returns their hash."""
        with self._explained():
            self._folder = self._fetch("model.safetensors.index.json", "model*.safetensors")
            index, files = "model.safetensors.index.json", ["model.safetensors"]
            if (self._folder / index).exists() and not (self._folder / files[0]).exists():
                files = sorted(set(self._parsed(index, _read_json)["weight_map"].values()))
            readers = [self._parsed(x, lambda p: safetensors.safe_open(p, "numpy")) for x in files]
            self._readers = {name: reader for reader in readers for name in reader.keys()}  # noqa: SIM118
            self._check_headers()
            return common.hash_of(map(self._finite_tensor, sorted(self._readers)))

    def read(self, key: Key) -> np.ndarray:
        """One parameter of the model, in the dtype that it is stored in."""
        arrays = [self._readers[name].get_tensor(name) for name in self._stored_names(key)]
        return common.transposed(key, np.stack(arrays) if key[0] == "layers" else arrays[0])

    def export(self, folder: Path, weights: dict[Key, Any]) -> None:
        """Writes a bf16 checkpoint that `Source` and the transformers library can read."""
        stored: dict[str, np.ndarray] = {}
        for key, array in weights.items():
            array = common.transposed(key, np.asarray(array, jnp.bfloat16))
            layers = array if key[0] == "layers" else [array]
            stored.update(zip(self._stored_names(key), layers, strict=True))
        # The first is the name from before transformers 5.
        settings = self._settings | dict.fromkeys(["torch_dtype", "dtype"], "bfloat16")
        common.write_checkpoint(folder, settings, stored)
        for path in {path for pattern in _COPIED for path in self._folder.glob(pattern)}:
            copy = folder / path.relative_to(self._folder)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)

    def _fetch(self, *patterns: str) -> Path:
        if Path(self._model).is_dir():
            return Path(self._model)
        return Path(snapshot_download(self._model, allow_patterns=list(patterns)))

    def _parsed(self, name: str, parse: Callable[[str], Any]) -> Any:
        if not (self._folder / name).exists():
            raise ValueError(f"it has no {name}")
        try:
            return parse(str(self._folder / name))
        except Exception as error:  # The tokenizers library raises plain Exception.
            raise ValueError(f"its {name} is damaged: {error}") from None

    def _finite_tensor(self, name: str) -> np.ndarray:
        if not np.isfinite(array := self._readers[name].get_tensor(name)).all():
            raise ValueError(f"its {name} is not finite")
        return array

    def _stored_names(self, key: Key) -> list[str]:
        """A parameter's name in a checkpoint; one name per layer for a stack."""
        module = key[-2]
        name = f"{module}.{'bias' if key[-1] == 'bias' else 'weight'}"
        if key[0] != "layers":
            return [name if module == "lm_head" else f"model.{name}"]
        if not module.endswith("layernorm"):
            name = f"{'mlp' if module in _MLP else 'self_attn'}.{name}"
        return [f"model.layers.{i}.{name}" for i in range(self.config.num_hidden_layers)]

    def _check_headers(self) -> None:
        unused = {name for name in self._readers if not name.endswith("rotary_emb.inv_freq")}
        for key, shape in self._shapes.items():
            shape = shape[1:] if key[0] == "layers" else shape
            wanted = list(shape[::-1] if key[-1] == "kernel" else shape)
            for name in self._stored_names(key):
                if name not in unused:
                    raise ValueError(f"its weights lack {name}")
                unused.remove(name)
                header = self._readers[name].get_slice(name)
                if header.get_dtype() not in ("BF16", "F16", "F32"):
                    raise ValueError(f"its {name} is quantized, to {header.get_dtype()}")
                if header.get_shape() != wanted:
                    raise ValueError(f"its {name} is {header.get_shape()}, not {wanted}")
        if "lm_head.weight" in unused:  # Some checkpoints store a tied weight twice.
            head = self._readers["lm_head.weight"].get_tensor("lm_head.weight")
            if np.array_equal(head, self.read(("embed_tokens", "embedding"))):
                unused.remove("lm_head.weight")
        if unused:
            raise ValueError(f"its config.json has no place for {min(unused)}")

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The hub's errors and a malformed config's have no common base.
            reason = f"its JSON lacks {error}" if isinstance(error, KeyError) else error
            raise SystemExit(
                f"Cannot load --model {self._model}: {reason}\nGive the Hugging Face name of a "
                f"model of a type in {MODEL_TYPES}, or a folder with its config.json, "
                "tokenizer.json and safetensors files."
            ) from None


def _read_json(path: str) -> dict[str, Any]:
    return json.loads(Path(path).read_bytes())


def _config(settings: dict[str, Any]) -> Config:
    """Refuses every setting that would make `transformers` compute something else."""
    # Since transformers 5, the base and the scaling of the rotation stand in one entry.
    rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    given = settings | rope | {"rope_type": rope.get("rope_type", rope.get("type", "default"))}
    served: dict[str, tuple[Any, ...]] = {
        "model_type": MODEL_TYPES,
        "hidden_act": ("silu",),
        "rope_type": ("default", "linear", "llama3"),
        "partial_rotary_factor": (1,),
        "quantization_config": (None,),
    }
    for key, values in served.items():
        if given.get(key, values[0]) not in values:
            raise ValueError(f"its {key} is {given[key]!r}, not {' or '.join(map(repr, values))}")

    kind, heads = given["model_type"], given["num_attention_heads"]
    scaled_by = {"default": (), "linear": ("factor",), "llama3": RopeScaling._fields}
    biased = _ATTENTION * given.get("attention_bias", False) + _MLP * given.get("mlp_bias", False)
    longest = given["max_position_embeddings"]
    if given.get("use_sliding_window", kind == "mistral"):  # Within it, attention is the usual one.
        longest = min(longest, given.get("sliding_window", 4096) or longest)
    return Config(
        vocab_size=given["vocab_size"],
        hidden_size=given["hidden_size"],
        intermediate_size=given["intermediate_size"],
        num_hidden_layers=given["num_hidden_layers"],
        num_attention_heads=heads,
        num_key_value_heads=given.get("num_key_value_heads") or heads,
        head_dim=given.get("head_dim") or given["hidden_size"] // heads,
        longest_row=longest,
        rms_norm_eps=given.get("rms_norm_eps", 1e-6),
        rope_theta=given.get("rope_theta", 10_000.0),
        rope_scaling=RopeScaling(*(given[key] for key in scaled_by[given["rope_type"]])),
        tie_word_embeddings=given.get("tie_word_embeddings", False),
        biased=_ATTENTION[:3] if kind == "qwen2" else biased,
        normalises_heads=kind == "qwen3",
    )
