"""The first residuals of a run with `dither=True`. Each codec knows how to draw its own."""

import functools
import warnings

import jax
import jax.numpy as jnp
from jax import Array

from optax_lamb._backend.fusion import widen_exactly, zeros_like
from optax_lamb._math.randomness import Key, random_bits, salt, step_seed
from optax_lamb._store import MasterCodec, registry
from optax_lamb._tree import Params, is_half
from optax_lamb._tree.placement import on_device


def check_storage(codec: MasterCodec, argument: str) -> None:
    if codec.residual_dtype is None:
        others = tuple(x for x in registry.storages() if x not in registry.storages_with(None))
        raise ValueError(
            f"`dither` starts the residuals at random, but `{argument}={codec.option!r}` keeps "
            f"none. Leave `dither` out, which 'stochastic' does not need, or use one of {others}."
        )


def random_residuals(codec: MasterCodec, tree: Params, key: Key) -> dict[str, Array]:
    """A residual for each half-precision leaf. A leaf that is only a shape counts as zeros."""
    half = {name: x for name, x in tree.floats.items() if is_half(x)}
    shapes = {k: jnp.zeros_like(x) for k, x in half.items() if isinstance(x, jax.ShapeDtypeStruct)}
    if shapes and codec.residual_dtype is not None and codec.residual_dtype.kind not in "iu":
        warnings.warn(
            f"`dither` does nothing for leaf '{next(iter(shapes))}': a {codec.residual_dtype} "
            "residual depends on its value, and `init` got only its shape. Call `init` on the "
            "loaded weights, or under `jax.eval_shape` if you need no values.",
            stacklevel=2,
        )
    seed = step_seed(key, jnp.zeros((), jnp.int32))
    return {
        name: _random_residual(codec, on_device(param), seed + salt(name, "dither"))
        for name, param in (half | shapes).items()
    }


@functools.partial(jax.jit, static_argnums=0)
def _random_residual(codec: MasterCodec, param: Array, seed: Array) -> Array:
    # The zeros give the noise, and so the residual, the sharding of the parameter.
    noise = zeros_like(param, jnp.dtype(jnp.uint32)) + random_bits(seed, param.shape)
    return codec.dither(widen_exactly(param), noise, param.dtype)
