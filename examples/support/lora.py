"""Merging trained LoRA adapters into the kernels of a bf16 model."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import optax_lamb
from support import common
from support.llama import Llama


def merge_adapters(model: Llama, seed: int) -> Llama:
    """Adds each adapter to its kernel, and returns a model without adapters. It uses `model` up.

    Part of an adapter's product is under half the spacing of bf16 values, and rounding to nearest
    would drop it. So it is added as an optimizer's step, rounded without bias.
    """

    @jax.jit
    def merged(key: jax.Array, index: int, kernels: jax.Array, a: jax.Array, b: jax.Array) -> Any:
        """One layer's kernel. The float32 product for all layers would not fit beside the model."""
        # With the seed alone, a model's next fine-tuning would round the same weights down again.
        key = jax.random.fold_in(key, b[index].view(jnp.uint8).sum(dtype=jnp.uint32))
        add = optax_lamb.with_master_weights(optax.identity(), storage="stochastic", key=key)
        product, kernel = (
            jnp.matmul(a[index], b[index], preferred_element_type=jnp.float32),
            kernels[index],
        )
        update, _ = add.update(product, add.init(kernel), kernel)
        return optax.apply_updates(kernel, update)

    rngs = nnx.Rngs(seed)
    for _, layer in nnx.iter_children(model.layers):
        if isinstance(layer, nnx.LoRALinear):
            arrays = layer.kernel[...], layer.lora.lora_a[...], layer.lora.lora_b[...]
            on_host = [np.array(merged(rngs(), i, *arrays)) for i in range(len(arrays[0]))]
            common.replace_value(layer.kernel, np.stack(on_host))
    base = nnx.state(model, nnx.Not(nnx.LoRAParam))
    plain = nnx.eval_shape(
        lambda: Llama(model.config, None, jnp.bfloat16, nnx.Rngs(0), model.compute)
    )
    return nnx.merge(nnx.graphdef(plain), base)
