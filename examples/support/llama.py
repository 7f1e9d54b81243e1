"""A compact Flax NNX decoder of Llama's shape, with optional LoRA adapters.

Its modules have the names that `transformers` gives them. The layers are stacked for a scan.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from support import common

QUERIES_AT_A_TIME = 512  # So that the memory of attention grows with the length, not its square.
LOGITS_AT_A_TIME = 2**26  # The loss goes in chunks of so many, but in no more than `MOST_CHUNKS`.
MOST_CHUNKS = 8  # The chunks' gradients for the head are added up in the dtype of the products.


class RopeScaling(NamedTuple):
    """Slows long waves by `factor`. It spares the short ones, and blends those in between."""

    factor: float = 1.0
    # Both count the turns that a wave makes within the context that the model first learned.
    low_freq_factor: float = 1e30
    high_freq_factor: float = 2e30
    original_max_position_embeddings: int = 1


@dataclasses.dataclass(frozen=True)
class Config:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    longest_sequence: int
    rms_norm_eps: float
    rope_theta: float
    rope_scaling: RopeScaling
    tie_word_embeddings: bool
    biased: tuple[str, ...]  # The projections that have a bias.
    normalises_heads: bool  # Whether each head's query and key go through a norm.


def _rotated(x: jax.Array, config: Config) -> jax.Array:
    """Rotary position embedding of `(sequences, length, heads, head_dim)`."""
    factor, low, high, context = config.rope_scaling
    speeds = config.rope_theta ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
    speeds *= np.interp(context * speeds / (2 * np.pi), [low, high], [1 / factor, 1])
    angles = jnp.arange(x.shape[1])[:, None, None] * speeds.astype(np.float32)
    cos, sin, (a, b) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


def _attended(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """Causal attention of `(sequences, length, heads, head_dim)`. It never holds all scores."""
    if q.shape[1] <= QUERIES_AT_A_TIME:
        return jax.nn.dot_product_attention(q, k, v, is_causal=True)
    # Their gradients add up over all the queries, and should do that in float32.
    wide, places = optax.tree.cast((k, v), jnp.float32), jnp.arange(q.shape[1])

    @jax.checkpoint
    def of_query(query_and_place: tuple[jax.Array, jax.Array]) -> jax.Array:
        (query, place), (k, v) = query_and_place, optax.tree.cast(wide, q.dtype)
        sees = (places <= place)[None, None, None]
        return jax.nn.dot_product_attention(query[:, None], k, v, mask=sees)[:, 0]

    by_place = jax.lax.map(of_query, (q.swapaxes(0, 1), places), batch_size=QUERIES_AT_A_TIME)
    return by_place.swapaxes(0, 1)


def _through_layer(layer: "Layer", x: jax.Array) -> jax.Array:
    """Computes in the dtype of `x`."""
    cast: Any = optax.tree.cast(layer, x.dtype)
    return cast(x)


class Layer(nnx.Module):
    def __init__(self, config: Config, rank: int | None, dtype: Any, rngs: nnx.Rngs) -> None:
        def linear(name: str, inputs: int, outputs: int) -> nnx.Linear:
            options = {"use_bias": name in config.biased, "param_dtype": dtype, "rngs": rngs}
            if rank is None:
                return nnx.Linear(inputs, outputs, **options)
            return nnx.LoRALinear(
                inputs, outputs, lora_rank=rank, lora_param_dtype=dtype, **options
            )

        def norm(width: int) -> nnx.RMSNorm:
            return nnx.RMSNorm(width, epsilon=config.rms_norm_eps, param_dtype=dtype, rngs=rngs)

        self.config, width, wide = config, config.hidden_size, config.intermediate_size
        queries = config.num_attention_heads * config.head_dim
        keys = config.num_key_value_heads * config.head_dim
        self.input_layernorm, self.post_attention_layernorm = norm(width), norm(width)
        self.q_proj = linear("q_proj", width, queries)
        self.k_proj = linear("k_proj", width, keys)
        self.v_proj = linear("v_proj", width, keys)
        self.o_proj = linear("o_proj", queries, width)
        self.gate_proj = linear("gate_proj", width, wide)
        self.up_proj = linear("up_proj", width, wide)
        self.down_proj = linear("down_proj", wide, width)
        if config.normalises_heads:
            self.q_norm, self.k_norm = norm(config.head_dim), norm(config.head_dim)

    def __call__(self, x: jax.Array) -> jax.Array:
        y, by_head = self.input_layernorm(x), (*x.shape[:2], -1, self.config.head_dim)
        q, k, v = (f(y).reshape(by_head) for f in (self.q_proj, self.k_proj, self.v_proj))
        if self.config.normalises_heads:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = _rotated(q, self.config), _rotated(k, self.config)
        attended = _attended(q, k, v)
        x += self.o_proj(attended.reshape(*x.shape[:2], -1))
        y = self.post_attention_layernorm(x)
        return x + self.down_proj(nnx.silu(self.gate_proj(y)) * self.up_proj(y))


class Llama(nnx.Module):
    """Takes padding only at the end of a sequence, and has no dropout.

    A `rank` gives each projection an adapter. It stores its parameters in `dtype`, and computes
    in `compute`, by default the device's.
    """

    def __init__(
        self, config: Config, rank: int | None, dtype: Any, rngs: nnx.Rngs, compute: Any = None
    ) -> None:
        options: dict[str, Any] = {"param_dtype": dtype, "rngs": rngs}
        self.config, width = config, config.hidden_size
        self.compute = compute or common.default_compute()
        keys = jax.random.split(rngs(), config.num_hidden_layers)
        self.layers = nnx.vmap(lambda key: Layer(config, rank, dtype, nnx.Rngs(key)))(keys)
        self.embed_tokens = nnx.Embed(config.vocab_size, width, **options)
        self.norm = nnx.RMSNorm(width, epsilon=config.rms_norm_eps, **options)
        if not config.tie_word_embeddings:
            self.lm_head = nnx.Linear(width, config.vocab_size, use_bias=False, **options)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """The float32 logits of the token that follows each of these."""
        return self._head()(self.through_layers(self.embed(tokens)))

    def embed(self, tokens: jax.Array) -> jax.Array:
        # Only the rows that occur are widened, or the gradient would need a float32 table.
        rows, places = jnp.unique(tokens, return_inverse=True, size=tokens.size)
        return common.look_up(self.embed_tokens.embedding[...][rows], places, self.compute)

    def through_layers(self, x: jax.Array) -> jax.Array:
        """The backward pass keeps only each layer's input, and computes the rest again."""
        again = jax.checkpoint(_through_layer, prevent_cse=False)
        return jax.lax.scan(lambda x, layer: (again(layer, x), None), x, self.layers)[0]

    def loss(self, x: jax.Array, labels: jax.Array, weights: jax.Array) -> jax.Array:
        """From the last layer's output: the weighted sum of the losses, per sequence."""
        head, (sequences, length) = self._head(), labels.shape

        def at_place(x_and_labels: tuple[jax.Array, jax.Array]) -> jax.Array:
            x, labels = x_and_labels
            return optax.softmax_cross_entropy_with_integer_labels(head(x), labels)

        chunks = min(-(-labels.size * self.config.vocab_size // LOGITS_AT_A_TIME), MOST_CHUNKS)
        if chunks == 1:
            return (at_place((x, labels)) * weights).sum() / sequences
        by_place = x.swapaxes(0, 1), labels.T
        losses = jax.lax.map(jax.checkpoint(at_place), by_place, batch_size=-(-length // chunks))
        return (losses.T * weights).sum() / sequences

    def _head(self) -> Callable[[jax.Array], jax.Array]:
        """The function from the last layer's output to float32 logits."""
        norm: Any = optax.tree.cast(self.norm, self.compute)
        is_tied = self.config.tie_word_embeddings
        kernel = (self.embed_tokens.embedding if is_tied else self.lm_head.kernel)[...]
        kernel = kernel.astype(self.compute)
        return lambda x: (norm(x) @ (kernel.T if is_tied else kernel)).astype(jnp.float32)
