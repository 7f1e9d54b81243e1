"""The Hugging Face checkpoints of the models that `llama.py` can compute."""

from typing import Any

import numpy as np
import transformers
from flax import nnx

from support.llama import Config, Llama, RopeScaling
from support.pretrained import Checkpoint, Key, require

_ATTENTION, _MLP = ("q_proj", "k_proj", "v_proj", "o_proj"), ("gate_proj", "up_proj", "down_proj")


class Source(Checkpoint):
    model_types = ("llama", "mistral", "qwen2", "qwen3")
    # It takes tokenizer.json as it is. `AutoTokenizer` builds its own rules for splitting a text,
    # and for SmolLM2 those are not the ones that the model was trained with.
    tokenizer_class = transformers.PreTrainedTokenizerFast

    def __init__(self, model: str) -> None:
        super().__init__(model)
        with self.explained():
            self.config = _config(self.settings)
            abstract = nnx.eval_shape(lambda: Llama(self.config, None, float, nnx.Rngs(0)))
        self.shapes = {key: x.shape for key, x in nnx.to_flat_state(nnx.state(abstract))}

    def stored_names(self, key: Key) -> list[str]:
        module = key[-2]
        name = f"{module}.{'bias' if key[-1] == 'bias' else 'weight'}"
        if key[0] != "layers":
            return [name if module == "lm_head" else f"model.{name}"]
        if not module.endswith("layernorm"):
            name = f"{'mlp' if module in _MLP else 'self_attn'}.{name}"
        return [f"model.layers.{i}.{name}" for i in range(self.config.num_hidden_layers)]

    def is_spare(self, name: str) -> bool:
        if name == "lm_head.weight":  # Some checkpoints store a tied weight twice.
            return np.array_equal(self.tensor(name), self.tensor("model.embed_tokens.weight"))
        return name.endswith("rotary_emb.inv_freq")


def _config(settings: Any) -> Config:
    given, rope, kind = vars(settings), settings.rope_parameters, settings.model_type
    scaled_by = {"default": (), "linear": ("factor",), "llama3": RopeScaling._fields}
    require(given | rope, hidden_act=("silu",), rope_type=(*scaled_by,), partial_rotary_factor=(1,))
    # Each type of model has its own projections with a bias, and reads only the options for those.
    biased: tuple[str, ...] = _ATTENTION[:3] if kind == "qwen2" else ()
    biased += _ATTENTION if kind in ("llama", "qwen3") and settings.attention_bias else ()
    biased += _MLP if kind == "llama" and settings.mlp_bias else ()
    longest = settings.max_position_embeddings
    if kind == "mistral" or "sliding_attention" in (given.get("layer_types") or ()):
        longest = min(longest, settings.sliding_window or longest)  # Within it, attention is plain.
    return Config(
        vocab_size=settings.vocab_size,
        hidden_size=settings.hidden_size,
        intermediate_size=settings.intermediate_size,
        num_hidden_layers=settings.num_hidden_layers,
        num_attention_heads=settings.num_attention_heads,
        num_key_value_heads=settings.num_key_value_heads,
        head_dim=given.get("head_dim") or settings.hidden_size // settings.num_attention_heads,
        longest_sequence=longest,
        rms_norm_eps=settings.rms_norm_eps,
        rope_theta=rope["rope_theta"],
        rope_scaling=RopeScaling(*(rope[key] for key in scaled_by[rope["rope_type"]])),
        tie_word_embeddings=settings.tie_word_embeddings,
        biased=biased,
        normalises_heads=kind == "qwen3",
    )
