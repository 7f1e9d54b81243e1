"""Merging trained LoRA adapters into the kernels of a bf16 model."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import optax_lamb
from support.llama import Llama


def merge_adapters(model: Llama, seed: int) -> Llama:
    """Adds each adapter to its kernel, and returns a model without adapters.

    Part of an adapter's product is under half a gap between bf16 values, and rounding to nearest
    would drop it. So it is added as an optimizer's step, rounded without bias.
    """
    add = optax_lamb.with_master_weights(optax.identity(), storage="stochastic", key=seed)

    @functools.partial(jax.jit, static_argnums=0)
    def merged(name: str, kernel: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        params = {name: kernel}  # Its name gives each kernel its own random bits.
        product = jnp.matmul(a, b, preferred_element_type=jnp.float32)
        updates, _ = add.update({name: product}, add.init(params), params)
        return optax.apply_updates(params, updates)[name]

    base: Any = nnx.state(nnx.clone(model), nnx.Not(nnx.LoRAParam))
    for name, layer in nnx.iter_children(model.layers):
        if isinstance(layer, nnx.LoRALinear):
            arrays = layer.kernel[...], layer.lora.lora_a[...], layer.lora.lora_b[...]
            base["layers"][name]["kernel"].set_value(merged(name, *arrays))
    plain = nnx.eval_shape(
        lambda: Llama(model.config, None, jnp.bfloat16, nnx.Rngs(0), model.compute)
    )
    return nnx.merge(nnx.graphdef(plain), base)
