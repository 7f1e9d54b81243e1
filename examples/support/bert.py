"""A compact Flax NNX BERT for masked-language modelling, and its Hugging Face checkpoint format."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx, traverse_util

from support import common
from support.pretrained import Checkpoint, Key, require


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
    """Takes unpadded sequences of one segment, and has no dropout. It computes in `compute`."""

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
        """The float32 logits at the given places of each sequence."""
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


class Source(Checkpoint):
    model_types = ("bert",)

    def __init__(self, model: str) -> None:
        super().__init__(model)
        with self.explained():
            given = vars(self.settings)
            require(given, hidden_act=("gelu",), position_embedding_type=("absolute",))
            require(given, tie_word_embeddings=(True,), is_decoder=(False,))
            self.config = Config(**{name: given[name] for name in Config.__annotations__})
            shapes = traverse_util.flatten_dict(abstract(self.config)[1])
        self.shapes = {key: x.shape for key, x in shapes.items()}

    def stored_names(self, key: Key) -> list[str]:
        if key == ("word_bias",):
            return ["cls.predictions.bias"]
        name = f"{_MODULES[key[-2]]}.{'bias' if key[-1] == 'bias' else 'weight'}"
        if key[0] != "layers":
            return [name]
        return [f"bert.encoder.layer.{i}.{name}" for i in range(self.config.num_hidden_layers)]

    def is_spare(self, name: str) -> bool:
        return not name.startswith("bert.encoder.")  # Such as the heads for other tasks.

    def load(self) -> dict[str, Any]:
        """All weights, in float32."""
        self.open_weights()
        return traverse_util.unflatten_dict({k: self.read(k, np.float32) for k in self.shapes})

    def save(self, folder: Path, params: dict[str, Any]) -> None:
        self.export(folder, traverse_util.flatten_dict(params), np.float32)
