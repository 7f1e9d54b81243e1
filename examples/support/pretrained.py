"""Reads and writes Hugging Face checkpoints, for Flax models whose layers are stacked."""

import contextlib
import json
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
import transformers
from huggingface_hub import snapshot_download

from support import common

Key = tuple[Any, ...]  # The path of a parameter in the model. A stack's starts with "layers".
# An export takes these files over unchanged. The tokenizer writes the other ones itself.
_COPIED = ("generation_config.json", "vocab.*", "merges.txt", "*.model", "*.model.v*", "*.tiktoken")
_TOKENIZER_FILES = ("*token*.json", "*.jinja")
_INDEX, _WEIGHTS = "model.safetensors.index.json", "model.safetensors"
_WEIGHT_FILE = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
SHARD_BYTES = 4 * 10**9  # An export is cut into files of at most this size, but no tensor is cut.
_PIECE = 2**16  # Characters to tokenize at a time. The tokenizer needs 150 bytes for each.


class Checkpoint:
    """A checkpoint in a folder, or by name on Hugging Face. The weights wait for `open_weights`.

    A subclass serves one family of models. It sets `shapes`, and says what the tensors are called.
    """

    model_types: tuple[str, ...]
    tokenizer_class: Any = transformers.AutoTokenizer
    shapes: dict[Key, tuple[int, ...]]

    def __init__(self, model: str) -> None:
        self._model = model
        with self.explained():
            self._folder = self._fetch("config.json", *_TOKENIZER_FILES, *_COPIED)
            self.settings = self._parsed("config.json", self._read_with(transformers.AutoConfig))
            require(vars(self.settings), quantization_config=(None,))
            require({"model_type": self.settings.model_type}, model_type=self.model_types)
            read_tokenizer = self._read_with(self.tokenizer_class)
            self.tokenizer = self._parsed("tokenizer.json", read_tokenizer)
            if max(self.tokenizer.get_vocab().values()) >= self.settings.vocab_size:
                raise ValueError("its tokenizer.json has more tokens than its config.json")

    def stored_names(self, key: Key) -> list[str]:
        """A parameter's name in a checkpoint; one name per layer for a stack."""
        raise NotImplementedError

    def is_spare(self, name: str) -> bool:
        """Whether the model is right without this tensor, for which it has no parameter."""
        raise NotImplementedError

    def add_bos_if_configured(self) -> None:
        """`transformers` 5 ignores `add_bos_token` in the config beside a tokenizer.json."""
        path, tokenizer = self._folder / "tokenizer_config.json", self.tokenizer
        is_asked_for = path.exists() and _read_json(path).get("add_bos_token")
        if is_asked_for and tokenizer.encode("a")[0] != tokenizer.bos_token_id:
            tokenizer.add_bos_token = True

    def open_weights(self) -> str:
        """Fetches the weights and checks them against the config. Returns their hash."""
        with self.explained():
            self._folder, files = self._fetch(_INDEX, "model*.safetensors"), [_WEIGHTS]
            if (self._folder / _INDEX).exists() and not (self._folder / _WEIGHTS).exists():
                files = sorted(set(self._parsed(_INDEX, _read_json)["weight_map"].values()))
            readers = [self._parsed(x, lambda p: safetensors.safe_open(p, "numpy")) for x in files]
            pairs = ((reader, name) for reader in readers for name in reader.keys())  # noqa: SIM118
            self._tensors = {_modern(name): (reader, name) for reader, name in pairs}
            self._check_headers()
            return common.hash_of(map(self._finite_tensor, sorted(self._tensors)))

    def tensor(self, name: str) -> np.ndarray:
        reader, stored_name = self._tensors[name]
        return reader.get_tensor(stored_name)

    def parts(self, key: Key) -> Iterator[tuple[Any, np.ndarray]]:
        """A parameter's tensors in their stored dtype, each after its index in the parameter."""
        for index, name in self._indices_and_names(key):
            yield index, _transposed(key, self.tensor(name))

    def read(self, key: Key, dtype: Any) -> np.ndarray:
        """One parameter of the model. The host holds it only once, beside one of its tensors."""
        array = np.empty(self.shapes[key], dtype)
        for index, part in self.parts(key):
            array[index] = part
        return array

    def export(
        self, folder: Path, weights: Mapping[Key, Any], dtype: Any, stop_token: int | None = None
    ) -> None:
        """Writes a checkpoint that this class and the transformers library can read.

        Generation will also end at any `stop_token`.
        """
        # The config keeps its own keys. In those of transformers 5, the tools that are built on
        # version 4 would miss the base of the rotation, and use a wrong one without a word.
        config = _read_json(self._folder / "config.json")
        config |= dict.fromkeys(["torch_dtype", "dtype"], np.dtype(dtype).name)
        draft = folder.with_suffix(".partial")  # So that a failure leaves the last export whole.
        with common.writing(folder):
            shutil.rmtree(draft, ignore_errors=True)
            self.tokenizer.save_pretrained(draft)
            _make_readable_by_version_4(draft / "tokenizer_config.json", self.tokenizer)
            for path in {path for pattern in _COPIED for path in self._folder.glob(pattern)}:
                shutil.copyfile(path, draft / path.name)
            common.write_json(draft / "config.json", config)
            if stop_token is not None:
                self._add_stop_token(draft / "generation_config.json", stop_token)
            self._write_weights(draft, weights, dtype)
            # `transformers` would prefer an earlier export's single file to a new set of shards.
            earlier = (x for x in folder.glob("model*") if _WEIGHT_FILE.fullmatch(x.name))
            stale = [x for x in earlier if not (draft / x.name).exists()]
            for path in sorted(draft.rglob("*")):  # Files that the user has put there stay.
                if path.is_file():
                    (place := folder / path.relative_to(draft)).parent.mkdir(
                        parents=True, exist_ok=True
                    )
                    path.replace(place)
            for path in stale:
                path.unlink()
            shutil.rmtree(draft)

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The hub's errors and a malformed config's have no common base.
            raise SystemExit(
                f"Cannot load --model {self._model}: {error}\nGive the Hugging Face name of a "
                f"model of a type in {self.model_types}, or a folder with its config.json, "
                "tokenizer.json and safetensors files."
            ) from None

    def _indices_and_names(self, key: Key) -> Iterator[tuple[Any, str]]:
        names = self.stored_names(key)
        return zip(range(len(names)) if key[0] == "layers" else [...], names, strict=True)

    def _write_weights(self, folder: Path, weights: Mapping[Key, Any], dtype: Any) -> None:
        """Writes one shard at a time, so that the host never holds a copy of the whole model."""
        shards: list[dict[str, tuple[Key, Any]]] = [{}]
        filled = total = 0
        for key, array in weights.items():
            size = array.size * np.dtype(dtype).itemsize // len(self.stored_names(key))
            for index, name in self._indices_and_names(key):
                if filled and filled + size > SHARD_BYTES:
                    shards.append({})
                    filled = 0
                shards[-1][name], filled, total = (key, index), filled + size, total + size
        files: dict[str, str] = {}
        for number, shard in enumerate(shards, 1):
            file = f"model-{number:05}-of-{len(shards):05}.safetensors" if shards[1:] else _WEIGHTS
            stored = {
                name: _transposed(key, _to_numpy(weights[key], index).astype(dtype, copy=False))
                for name, (key, index) in shard.items()
            }
            safetensors.numpy.save_file(stored, folder / file, {"format": "pt"})
            del stored
            # safetensors lets only the owner read its file, whatever the umask says.
            shutil.copymode(folder / "config.json", folder / file)
            files |= dict.fromkeys(shard, file)
        if shards[1:]:
            index = {"metadata": {"total_size": total}, "weight_map": files}
            common.write_json(folder / _INDEX, index)

    def _add_stop_token(self, path: Path, token: int) -> None:
        """Without this file, `transformers` takes the special tokens from the model's config."""
        special = {f"{x}_token_id": getattr(self.settings, f"{x}_token_id") for x in ("bos", "eos")}
        settings = _read_json(path) if path.exists() else special
        known = jax.tree.leaves([settings.get("eos_token_id"), self.tokenizer.eos_token_id, token])
        stop_tokens = list(dict.fromkeys(known))
        common.write_json(path, settings | {"eos_token_id": stop_tokens})

    def _fetch(self, *patterns: str) -> Path:
        if Path(self._model).is_dir():
            return Path(self._model)
        return Path(snapshot_download(self._model, allow_patterns=list(patterns)))

    def _read_with(self, reader: Any) -> Callable[[Path], Any]:
        return lambda _: reader.from_pretrained(self._folder, trust_remote_code=False)

    def _parsed(self, name: str, parse: Callable[[Path], Any]) -> Any:
        if not (self._folder / name).exists():
            raise ValueError(f"it has no {name}")
        try:
            return parse(self._folder / name)
        except Exception as error:  # The tokenizers library raises plain Exception.
            raise ValueError(f"its {name} is damaged: {error}") from None

    def _finite_tensor(self, name: str) -> np.ndarray:
        if not np.isfinite(array := self.tensor(name)).all():
            raise ValueError(f"its {name} is not finite")
        return array

    def _check_headers(self) -> None:
        unused = set(self._tensors)
        for key, shape in self.shapes.items():
            shape = shape[1:] if key[0] == "layers" else shape
            wanted = list(shape[::-1] if key[-1] == "kernel" else shape)
            for name in self.stored_names(key):
                if name not in unused:
                    raise ValueError(f"its weights lack {name}")
                unused.remove(name)
                reader, stored_name = self._tensors[name]
                header = reader.get_slice(stored_name)
                if header.get_dtype() not in ("BF16", "F16", "F32"):
                    raise ValueError(f"its {name} is quantized, to {header.get_dtype()}")
                if header.get_shape() != wanted:
                    raise ValueError(f"its {name} is {header.get_shape()}, not {wanted}")
        if unused := {name for name in unused if not self.is_spare(name)}:
            raise ValueError(f"its config.json has no place for {min(unused)}")


def require(settings: Mapping[str, Any], **served: tuple[Any, ...]) -> None:
    """Refuses a setting that would make `transformers` compute something else than we do."""
    for name, values in served.items():
        if (value := settings.get(name)) is not None and value not in values:
            raise ValueError(f"its {name} is {value!r}, not {' or '.join(map(repr, values))}")


def tokenize(text: str, tokenizer: Any) -> np.ndarray:
    """All of the text, with no tokens added. It goes in pieces that end where a word does."""

    def encode(piece: str) -> list[int]:
        return tokenizer.encode(piece, add_special_tokens=False, verbose=False)

    pieces, start, between_words = [], 0, re.compile(r"(?<=\w) \w")
    while start < len(text):
        found = between_words.search(text, start + _PIECE, start + 2 * _PIECE)
        end = found.start() if found else start + 2 * _PIECE
        # Some tokenizers put a space before a text. So each later piece follows a word of ours.
        lead = "a" if start and text[start] == " " else ""
        pieces.append(np.array(encode(lead + text[start:end])[len(encode(lead)) :], np.int32))
        start = end
    return np.concatenate(pieces)


def _make_readable_by_version_4(path: Path, tokenizer: Any) -> None:
    """Gives a tokenizer's config the names that both `transformers` 4 and 5 know."""
    config = _read_json(path) | {"model_input_names": tokenizer.model_input_names}
    if config["tokenizer_class"] == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(config.get("extra_special_tokens"), list):  # Version 4 expects a dictionary.
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    common.write_json(path, config)


def _read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes())


def _modern(name: str) -> str:
    """BERT's first checkpoints call the parameters of a LayerNorm gamma and beta."""
    return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")


def _to_numpy(array: Any, index: Any) -> np.ndarray:
    """`array[index]`. If JAX copied the whole array to the host, it would keep that copy."""
    is_sliced_on_device = isinstance(array, jax.Array) and index is not ...
    return np.asarray(_layer_of(array, index) if is_sliced_on_device else np.asarray(array)[index])


@jax.jit
def _layer_of(stacked: jax.Array, index: int) -> jax.Array:
    layer = jax.lax.dynamic_slice_in_dim(stacked, index, 1)
    return jax.device_put(layer, jax.memory.Space.Device)[0]


def _transposed(key: Key, array: np.ndarray) -> np.ndarray:
    """PyTorch and Flax store a kernel's two axes in opposite order."""
    return np.ascontiguousarray(array.swapaxes(-1, -2) if key[-1] == "kernel" else array)
