"""A compact Flax NNX BERT for masked-language modelling, and its Hugging Face checkpoint format."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors.numpy
from flax import nnx, traverse_util
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import common


@dataclasses.dataclass(frozen=True)
class Config:
    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    intermediate_size: int
    max_position_embeddings: int
    type_vocab_size: int = 2
    layer_norm_eps: float = 1e-12


def _norm(config: Config, rngs: nnx.Rngs) -> nnx.LayerNorm:
    return nnx.LayerNorm(config.hidden_size, epsilon=config.layer_norm_eps, rngs=rngs)


class Layer(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        width, self.heads = config.hidden_size, config.num_attention_heads
        self.query, self.key, self.value, self.out = (
            nnx.Linear(width, width, rngs=rngs) for _ in range(4)
        )
        self.up = nnx.Linear(width, config.intermediate_size, rngs=rngs)
        self.down = nnx.Linear(config.intermediate_size, width, rngs=rngs)
        self.attention_norm, self.mlp_norm = _norm(config, rngs), _norm(config, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        projections = self.query, self.key, self.value
        heads = (project(x).reshape(*x.shape[:2], self.heads, -1) for project in projections)
        attended = jax.nn.dot_product_attention(*heads).reshape(x.shape)
        x = self.attention_norm(x + self.out(attended))
        return self.mlp_norm(x + self.down(nnx.gelu(self.up(x), approximate=False)))


class Bert(nnx.Module):
    """Takes rows of one segment, without padding, and has no dropout. It computes in `compute`."""

    def __init__(self, config: Config, rngs: nnx.Rngs, compute: Any) -> None:
        width, self.compute = config.hidden_size, compute
        self.words = nnx.Embed(config.vocab_size, width, rngs=rngs)
        self.positions = nnx.Embed(config.max_position_embeddings, width, rngs=rngs)
        self.types = nnx.Embed(config.type_vocab_size, width, rngs=rngs)
        self.input_norm = _norm(config, rngs)
        keys = jax.random.split(rngs(), config.num_hidden_layers)
        self.layers = nnx.vmap(lambda key: Layer(config, nnx.Rngs(key)))(keys)
        self.head, self.head_norm = nnx.Linear(width, width, rngs=rngs), _norm(config, rngs)
        self.word_bias = nnx.Param(jnp.zeros(config.vocab_size))

    def __call__(self, tokens: jax.Array, places: jax.Array) -> jax.Array:
        """The float32 logits at the given places of each row."""
        # These are summed in float32, and so are their gradients, which add up over many tokens.
        x = common.look_up(self.words.embedding[...], tokens, jnp.float32)
        x += self.positions.embedding[: tokens.shape[1]].astype(jnp.float32)
        x += self.types.embedding[0].astype(jnp.float32)
        cast: Any = optax.tree.cast(self, self.compute)
        stack = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        x = stack(cast.input_norm(x.astype(self.compute)), cast.layers)
        x = jnp.take_along_axis(x, places[..., None], axis=1)
        x = cast.head_norm(nnx.gelu(cast.head(x), approximate=False))
        return (x @ cast.words.embedding[...].T).astype(jnp.float32) + self.word_bias[...]


def abstract(config: Config, compute: Any = jnp.float32) -> tuple[Any, dict[str, Any]]:
    """The model's graph, and the shapes of its parameters as nested dicts."""
    graph, shapes = nnx.split(nnx.eval_shape(lambda: Bert(config, nnx.Rngs(0), compute)))
    return graph, nnx.to_pure_dict(shapes)


_MODULES = {
    "words": "bert.embeddings.word_embeddings",
    "positions": "bert.embeddings.position_embeddings",
    "types": "bert.embeddings.token_type_embeddings",
    "input_norm": "bert.embeddings.LayerNorm",
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "out": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "up": "intermediate.dense",
    "down": "output.dense",
    "mlp_norm": "output.LayerNorm",
    "head": "cls.predictions.transform.dense",
    "head_norm": "cls.predictions.transform.LayerNorm",
}


def _stored_names(path: tuple[str, ...], layers: int) -> list[str]:
    """A parameter's name in a checkpoint; one name per layer for a stack."""
    if path == ("word_bias",):
        return ["cls.predictions.bias"]
    name = f"{_MODULES[path[-2]]}.{'bias' if path[-1] == 'bias' else 'weight'}"
    if path[0] != "layers":
        return [name]
    return [f"bert.encoder.layer.{layer}.{name}" for layer in range(layers)]


def load(model: str) -> tuple[Config, Tokenizer, dict[str, Any]]:
    """Reads a model from a folder, or by name from Hugging Face. The weights are float32."""

    def file(name: str) -> str:
        return str(Path(model, name)) if Path(model).is_dir() else hf_hub_download(model, name)

    try:
        settings = json.loads(Path(file("config.json")).read_bytes())
        needed = {"model_type": "bert", "hidden_act": "gelu", "position_embedding_type": "absolute"}
        for key, value in (needed | {"tie_word_embeddings": True, "is_decoder": False}).items():
            if settings.get(key, value) != value:
                raise ValueError(f"its {key} is {settings[key]!r}, not {value!r}")
        config = Config(**{k: v for k, v in settings.items() if k in Config.__annotations__})
        tokenizer = Tokenizer.from_file(file("tokenizer.json"))
        return (
            config,
            tokenizer,
            _stack(safetensors.numpy.load_file(file("model.safetensors")), config),
        )
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise SystemExit(
            f"Cannot load --model {model}: {error}\nGive the Hugging Face name of a BERT masked-"
            "language model, or a folder with config.json, tokenizer.json and model.safetensors."
        ) from None


def _stack(stored: dict[str, np.ndarray], config: Config) -> dict[str, Any]:
    # The original checkpoints call LayerNorm's parameters gamma and beta.
    stored = {
        k.replace(".gamma", ".weight").replace(".beta", ".bias"): v for k, v in stored.items()
    }
    if any(name.startswith(f"bert.encoder.layer.{config.num_hidden_layers}.") for name in stored):
        raise ValueError("its weights have more layers than its config.json")
    params = {}
    for path, wanted in traverse_util.flatten_dict(abstract(config)[1]).items():
        names = _stored_names(path, config.num_hidden_layers)
        if missing := [name for name in names if name not in stored]:
            raise ValueError(f"its weights lack {missing[0]}")
        array = np.stack([stored[name] for name in names], dtype=np.float32)
        params[path] = common.transposed(path, array if path[0] == "layers" else array[0])
        if params[path].shape != wanted.shape:
            raise ValueError(f"the shape of {names[0]} does not match its config.json")
    return traverse_util.unflatten_dict(params)


def save(folder: Path, config: Config, tokenizer: Tokenizer, params: dict[str, Any]) -> None:
    """Writes a folder that `load` and the transformers library can read."""
    stored: dict[str, np.ndarray] = {}
    for path, array in traverse_util.flatten_dict(params).items():
        array = common.transposed(path, np.asarray(array))
        names = _stored_names(path, config.num_hidden_layers)
        stored.update(zip(names, array if path[0] == "layers" else [array], strict=True))
    common.write_checkpoint(folder, dataclasses.asdict(config) | {"model_type": "bert"}, stored)
    tokenizer.save(str(folder / "tokenizer.json"))
    special = {
        f"{name}_token": f"[{name.upper()}]" for name in ("unk", "pad", "cls", "sep", "mask")
    }
    tokenizer_settings = {
        # This class takes tokenizer.json as it is. BertTokenizer would lower a cased model's text.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "token_type_ids", "attention_mask"],
        "model_max_length": config.max_position_embeddings,
    } | {key: token for key, token in special.items() if tokenizer.token_to_id(token) is not None}
    common.write_json(folder / "tokenizer_config.json", tokenizer_settings)
