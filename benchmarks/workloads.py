"""The parameter trees and the optimizers that the benchmarks compare."""

import argparse
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import optax_lamb

Shapes = dict[str, tuple[int, ...]]


def _dense(name: str, *shape: int) -> Shapes:
    return {f"{name}.kernel": shape, f"{name}.bias": shape[-1:]}


def _norm(name: str, width: int) -> Shapes:
    return {f"{name}.scale": (width,), f"{name}.bias": (width,)}


def _block(name: str, width: int) -> Shapes:
    shapes = _dense(f"{name}.up", width, 4 * width) | _dense(f"{name}.down", 4 * width, width)
    for part in ("query", "key", "value", "out"):
        shapes |= _dense(f"{name}.{part}", width, width)
    return shapes | _norm(f"{name}.norm1", width) | _norm(f"{name}.norm2", width)


def bert(layers: int = 12, width: int = 768, vocabulary: int = 30522) -> Shapes:
    shapes: Shapes = {"words": (vocabulary, width), "positions": (512, width), "types": (2, width)}
    for layer in range(layers):
        shapes |= _block(f"layer{layer}", width)
    return shapes | _norm("norm", width) | _dense("pooler", width, width)


def stacked() -> Shapes:
    """BERT-base with its layers stacked for a scan."""
    return bert(layers=0) | {name: (12, *shape) for name, shape in _block("stack", 768).items()}


def resnet50() -> Shapes:
    def conv(name: str, side: int, inputs: int, outputs: int) -> Shapes:
        return {f"{name}.kernel": (side, side, inputs, outputs)} | _norm(name, outputs)

    shapes, inputs = conv("stem", 7, 3, 64), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        shapes |= conv(f"{width}.shortcut", 1, inputs, 4 * width)
        for block in range(blocks):
            name = f"{width}.{block}"
            shapes |= conv(f"{name}a", 1, inputs, width) | conv(f"{name}b", 3, width, width)
            shapes |= conv(f"{name}c", 1, width, inputs := 4 * width)
    return shapes | _dense("head", 2048, 1000)


def decoder() -> Shapes:
    """GPT-2's vocabulary, with a head of its own."""
    shapes = {
        name: x for name, x in bert(vocabulary=50257).items() if name[:4] not in ("type", "pool")
    }
    return shapes | {"positions": (1024, 768), "head.kernel": (768, 50257)}


def adapters(layers: int = 32, width: int = 4096, rank: int = 16) -> Shapes:
    """Low-rank adapters on the queries and values of a large model."""
    names = [f"layer{layer}.{part}" for layer in range(layers) for part in ("query", "value")]
    return {f"{x}.a": (width, rank) for x in names} | {f"{x}.b": (rank, width) for x in names}


def uniform(leaves: int, *shape: int) -> Shapes:
    return {f"leaf{i}": shape for i in range(leaves)}


TREES: dict[str, Callable[[], Shapes]] = {
    "bert": bert,
    "bert-1": lambda: bert(layers=1, vocabulary=4096),
    "resnet": resnet50,
    "decoder": decoder,
    "adapters": adapters,
    "stacked": stacked,
    "small": lambda: uniform(2000, 1024),
    "small-200": lambda: uniform(200, 1024),
    "medium": lambda: uniform(200, 64, 768),
    "medium-x10": lambda: uniform(200, 640, 768),
    "large": lambda: uniform(1, 16384, 8192),
}


class Contender(NamedTuple):
    optimizer: optax.GradientTransformation
    dtype: Any
    least_bytes: int  # Per parameter and step, if each pass reads and writes each array once.


def contenders(tree: str) -> dict[str, Contender]:
    def layer_axes(params: Any) -> Any:
        return {name: 0 if name.startswith("stack") else None for name in params}

    axes = layer_axes if tree == "stacked" else None

    def lamb(rate: Any = 1e-3, **options: Any) -> optax.GradientTransformation:
        return optax_lamb.lamb(rate, weight_decay=0.01, layer_axes=axes, **options)

    def sgd(**options: Any) -> optax.GradientTransformation:
        return optax_lamb.momentum_sgd(1e-3, **options)

    def own_adamw(**options: Any) -> optax.GradientTransformation:
        return optax_lamb.adamw(1e-3, weight_decay=0.01, **options)

    def packed(storage: str) -> dict[str, str]:
        return {"master_weights": storage, "moment_dtype": "packed2"}

    def accumulated(inner: optax.GradientTransformation) -> optax.GradientTransformation:
        return optax.MultiSteps(inner, 4).gradient_transformation()

    def narrowed(inner: optax.GradientTransformation) -> optax.GradientTransformation:
        return optax_lamb.with_master_weights(inner, storage="split8", moment_dtype=bf16)

    parts = optax.chain(
        optax_lamb.scale_by_adam(eps=1e-6),
        optax.add_decayed_weights(0.01),
        optax_lamb.scale_by_trust_ratio(layer_axes=axes),
        optax.scale_by_learning_rate(1e-3),
    )
    weights = optax_lamb.exclude_by_name("bias", "scale")
    schedule = optax.warmup_cosine_decay_schedule(0, 1e-3, 10, 1000)
    options = lamb(schedule, mask=weights, trust_mask=weights, ratio_bounds=(0.01, 10))
    clip = optax_lamb.rescale_and_clip(max_norm=1.0)
    adamw = optax.adamw(1e-3, weight_decay=0.01)
    lion, muon = optax.lion(1e-4), optax.contrib.muon(1e-3)
    f32, bf16, f16 = jnp.float32, jnp.bfloat16, jnp.float16
    return {
        "optax.lamb": Contender(optax.lamb(1e-3, weight_decay=0.01), f32, 40),
        "optax.lamb-bf16": Contender(optax.lamb(1e-3, weight_decay=0.01), bf16, 20),
        "optax.adamw": Contender(adamw, f32, 28),
        "optax.adamw-wrapped": Contender(optax_lamb.with_master_weights(adamw), bf16, 30),
        "optax.sgd": Contender(optax.sgd(1e-3, 0.9), f32, 20),
        "optax.sgd-bf16": Contender(optax.sgd(1e-3, 0.9), bf16, 10),
        "optax.lion": Contender(lion, f32, 20),
        "optax.muon": Contender(muon, f32, 20),
        "lion-3byte": Contender(narrowed(lion), bf16, 12),
        "muon-3byte": Contender(narrowed(muon), bf16, 12),
        "lamb": Contender(lamb(), f32, 40),
        "lamb-12byte": Contender(lamb(), bf16, 44),
        "lamb-fp16": Contender(lamb(), f16, 44),
        "lamb-10byte": Contender(lamb(master_weights="split"), bf16, 38),
        "lamb-no-master": Contender(lamb(master_weights=None), bf16, 32),
        "lamb-4byte": Contender(lamb(master_weights="stochastic", moment_dtype=bf16), bf16, 20),
        "lamb-5byte": Contender(lamb(master_weights="split8", moment_dtype=bf16), bf16, 23),
        "lamb-3byte": Contender(lamb(**packed("split8")), bf16, 17),
        "lamb-2byte": Contender(lamb(**packed("stochastic")), bf16, 14),
        "lamb-options": Contender(options, f32, 40),
        "lamb-clipped": Contender(optax.chain(clip, lamb()), f32, 44),
        "lamb-fp16-scaled": Contender(optax_lamb.with_loss_scaling(lamb()), f16, 46),
        "lamb-multisteps": Contender(accumulated(lamb()), f32, 40),
        "parts": Contender(optax_lamb.with_master_weights(parts), f32, 40),
        "adamw": Contender(own_adamw(), f32, 28),
        "adamw-12byte": Contender(own_adamw(), bf16, 30),
        "adamw-10byte": Contender(own_adamw(master_weights="split"), bf16, 26),
        "adamw-4byte": Contender(
            own_adamw(master_weights="stochastic", moment_dtype=bf16), bf16, 14
        ),
        "adamw-5byte": Contender(own_adamw(master_weights="split8", moment_dtype=bf16), bf16, 16),
        "adamw-3byte": Contender(own_adamw(**packed("split8")), bf16, 12),
        "adamw-2byte": Contender(own_adamw(**packed("stochastic")), bf16, 10),
        "sgd": Contender(sgd(), f32, 20),
        "sgd-bf16": Contender(sgd(), bf16, 22),
        "sgd-split": Contender(sgd(master_weights="split"), bf16, 18),
        "sgd-split8": Contender(sgd(master_weights="split8"), bf16, 16),
        "sgd-2byte": Contender(sgd(master_weights="stochastic", momentum_dtype=bf16), bf16, 10),
    }


def abstract_inputs(shapes: Shapes, contender: Contender) -> tuple[Any, Any, Any]:
    """The parameters, the state and the gradients, as shapes."""
    params = {name: jax.ShapeDtypeStruct(shape, contender.dtype) for name, shape in shapes.items()}
    return params, jax.eval_shape(contender.optimizer.init, params), params


def stepper(optimizer: optax.GradientTransformation) -> Any:
    def step(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def jitted_step(optimizer: optax.GradientTransformation) -> Any:
    return jax.jit(stepper(optimizer), donate_argnums=(0, 1))


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    return parser


def print_table(title: str, rows: Sequence[dict[str, Any]]) -> None:
    def cell(value: Any) -> str:
        return f"{value:.2f}" if isinstance(value, float) else "-" if value is None else str(value)

    lines = [list(rows[0]), *([cell(value) for value in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print(f"\n{title}")
    for line in lines:
        print("  ".join(text.rjust(n) for text, n in zip(line, widths, strict=True)), flush=True)


def save(path: Path | None, results: Any) -> None:
    if path is not None:
        path.write_text(json.dumps(results, indent=1) + "\n")
