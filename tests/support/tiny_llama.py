"""Writes a tiny checkpoint in the layout of `transformers`, with no code of the example's."""

import json

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["<unk>", "the", "cat", "sat", "on", "a", "café", "mat"]
SETTINGS = {
    "model_type": "llama",
    "vocab_size": 16,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "rope_theta": 100.0,
    "tie_word_embeddings": True,
    "note": "déjà vu",
}


def shapes(settings):
    width, wide, kind = (
        settings["hidden_size"],
        settings["intermediate_size"],
        settings["model_type"],
    )
    head = settings.get("head_dim", width // settings["num_attention_heads"])
    queries, keys = (head * settings[f"num_{x}_heads"] for x in ("attention", "key_value"))
    attention = {
        "q": (queries, width),
        "k": (keys, width),
        "v": (keys, width),
        "o": (width, queries),
    }
    mlp = {"gate": (wide, width), "up": (wide, width), "down": (width, wide)}
    layer = {f"{x}_layernorm.weight": (width,) for x in ("input", "post_attention")}
    for block, option, matrices in (("self_attn", "attention", attention), ("mlp", "mlp", mlp)):
        for name, shape in matrices.items():
            layer[f"{block}.{name}_proj.weight"] = shape
            if settings.get(f"{option}_bias") or (kind == "qwen2" and name in "qkv"):
                layer[f"{block}.{name}_proj.bias"] = shape[:1]
    if kind == "qwen3":
        layer |= {f"self_attn.{x}_norm.weight": (head,) for x in "qk"}
    found = {"model.embed_tokens.weight": (settings["vocab_size"], width)}
    found["model.norm.weight"] = (width,)
    if not settings["tie_word_embeddings"]:
        found["lm_head.weight"] = found["model.embed_tokens.weight"]
    for i in range(settings["num_hidden_layers"]):
        found |= {f"model.layers.{i}.{name}": shape for name, shape in layer.items()}
    return found


def write(folder, dtype=jnp.bfloat16, shards=1, **changes):
    settings, rng = SETTINGS | changes, np.random.default_rng(0)
    weights = {
        name: rng.normal("norm" in name, 0.2, shape).astype(dtype)
        for name, shape in shapes(settings).items()
    }
    folder.mkdir()
    files = (
        [f"model-{i}.safetensors" for i in range(shards)] if shards > 1 else ["model.safetensors"]
    )
    places = {name: files[i % shards] for i, name in enumerate(weights)}
    for file in files:
        part = {name: x for name, x in weights.items() if places[name] == file}
        safetensors.numpy.save_file(part, folder / file, {"format": "pt"})
    if shards > 1:
        index = {"metadata": {}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(settings))
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.enable_truncation(20)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return folder
