"""A decoder of Llama's shape in plain JAX, for compiling `layerwise` at any size.

Its layers are scanned on axis 0, scanned on axis 1, or kept in a list. It is never trained.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AbstractMesh, AxisType, NamedSharding

import optax_lamb

STACKINGS = ("scan", "axis-1", "list")
TX = optax_lamb.adamw(1e-5, master_weights="split8", moment_dtype="packed2")
# Otherwise XLA has only two transfers under way, unless they are slices on axis 0 in a loop.
MANY_TRANSFERS = {"xla_gpu_experimental_parallel_async_compute_limit": 1000}
_MESH = AbstractMesh((1,), ("data",), (AxisType.Auto,))
_HEAD, _CHUNK = 128, 512  # The width of a head, and the tokens that attend or are scored at a time.


class Decoder(NamedTuple):
    words: int
    width: int
    wide: int
    depth: int
    stacking: str = "scan"

    def shapes(self) -> Any:
        def leaf(*shape: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, jnp.bfloat16)

        width, keys = self.width, min(8 * _HEAD, self.width)
        layer = {"q": (width, width), "k": (width, keys), "v": (width, keys), "o": (width, width)}
        layer |= {"gate": (width, self.wide), "up": (width, self.wide), "down": (self.wide, width)}
        sizes = layer | {"attention_norm": (width,), "mlp_norm": (width,)}
        axis = int(self.stacking == "axis-1")
        layers: Any = {k: leaf(*x[:axis], self.depth, *x[axis:]) for k, x in sizes.items()}
        if self.stacking == "list":
            layers = [{k: leaf(*x) for k, x in sizes.items()} for _ in range(self.depth)]
        ends = {"embed": leaf(self.words, width), "head": leaf(width, self.words)}
        return ends | {"layers": layers, "norm": leaf(width)}

    def loss(self, params: Any, tokens: jax.Array) -> jax.Array:
        x, layers, again = params["embed"][tokens], params["layers"], jax.checkpoint(_layer)
        if self.stacking == "list":
            for weights in layers:
                x = again(weights, x)
        else:
            axis = int(self.stacking == "axis-1")
            layers = jax.tree.map(lambda stack: jnp.moveaxis(stack, axis, 0), layers)
            x, _ = jax.lax.scan(lambda x, weights: (again(weights, x), None), x, layers)

        @jax.checkpoint
        def at_place(x_and_labels: tuple[jax.Array, jax.Array]) -> jax.Array:
            logits = _normalised(x_and_labels[0], params["norm"]) @ params["head"]
            losses = optax.softmax_cross_entropy_with_integer_labels
            return losses(logits.astype(jnp.float32), x_and_labels[1])

        by_place = x.swapaxes(0, 1), jnp.roll(tokens, -1, 1).T
        return jax.lax.map(at_place, by_place, batch_size=min(_CHUNK, x.shape[1])).mean()


LLAMA_8B, LLAMA_70B = Decoder(128_256, 4096, 14336, 32), Decoder(128_256, 8192, 28672, 80)


def _normalised(x: jax.Array, scale: jax.Array) -> jax.Array:
    mean_square = jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True)
    return (x * jax.lax.rsqrt(mean_square + 1e-6)).astype(x.dtype) * scale


def _layer(weights: Any, x: jax.Array) -> jax.Array:
    y, places = _normalised(x, weights["attention_norm"]), jnp.arange(x.shape[1])
    q, k, v = ((y @ weights[name]).reshape(*x.shape[:2], -1, _HEAD) for name in "qkv")

    @jax.checkpoint
    def attend(query_and_place: tuple[jax.Array, jax.Array]) -> jax.Array:
        sees = (places <= query_and_place[1])[None, None, None]
        return jax.nn.dot_product_attention(query_and_place[0][:, None], k, v, mask=sees)

    attended = jax.lax.map(attend, (q.swapaxes(0, 1), places), batch_size=min(_CHUNK, len(places)))
    x += attended.swapaxes(0, 1).reshape(x.shape) @ weights["o"]
    y = _normalised(x, weights["mlp_norm"])
    return x + (jax.nn.silu(y @ weights["gate"]) * (y @ weights["up"])) @ weights["down"]


class Run(NamedTuple):
    """A way to train a decoder, with one sequence in each micro-batch."""

    model: Any  # It has `shapes` and `loss`.
    is_layerwise: bool = True
    sequences: int = 1
    max_norm: float | None = None
    offload: str | None = None  # What is in host memory: "state" or "all".
    length: int = 4096

    def trainer(self) -> Any:
        options: Any = {"micro_batches": self.sequences, "max_norm": self.max_norm}
        return optax_lamb.layerwise(TX, self.model.loss, **options, offload=bool(self.offload))

    def arguments(self) -> tuple[Any, Any, Any]:
        """The shapes of the parameters, the state and the batch, each in its kind of memory."""
        params, tokens = self.model.shapes(), jnp.zeros((self.sequences, self.length), int)
        tokens = _placed(tokens)
        if not self.is_layerwise:
            return _placed(params), _placed(jax.eval_shape(TX.init, params)), tokens
        state = jax.eval_shape(self.trainer().init, params, tokens)
        return _placed(params, self.offload == "all"), _placed(state, bool(self.offload)), tokens

    def trace(self, arguments: Any = None) -> jax.stages.Traced:
        def standard_step(params: Any, state: Any, tokens: jax.Array) -> Any:
            loss, grads = jax.value_and_grad(self.model.loss)(params, tokens)
            if self.max_norm:
                grads, _ = optax_lamb.rescale_and_clip(max_norm=self.max_norm).update(grads, ())
            updates, state = TX.update(grads, state, params)
            return optax.apply_updates(params, updates), state, loss

        arguments = arguments or self.arguments()
        layout = jax.tree.map(lambda x: x.sharding, arguments)
        is_scanned = getattr(self.model, "stacking", "scan") == "scan"
        step = jax.jit(
            self.trainer().step if self.is_layerwise else standard_step,
            in_shardings=layout,
            out_shardings=(*layout[:2], None),
            donate_argnums=(0, 1),
            compiler_options=MANY_TRANSFERS if self.offload and not is_scanned else None,
        )
        return step.trace(*arguments)


def _placed(tree: Any, is_on_host: bool = False) -> Any:
    def of_leaf(x: Any) -> jax.ShapeDtypeStruct:
        memory = "pinned_host" if is_on_host and x.ndim else "device"
        sharding = NamedSharding(_MESH, jax.P(), memory_kind=memory)
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    return jax.tree.map(of_leaf, tree)
