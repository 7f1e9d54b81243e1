"""Two ways to train the language model: by the standard training step, and layer by layer.

Both keep a run as two trees of arrays, the `changing` one and the `frozen` one.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

import optax_lamb
from support import common
from support.common import AnyMesh
from support.llama import Llama
from support.lm_text import Batch


def loss_of(model: Llama, batch: Batch) -> jax.Array:
    x = model.through_layers(model.embed(batch.tokens))
    return model.loss(x, batch.labels, batch.weights)


@jax.jit
@optax_lamb.streamed
def held_out_loss(model: Llama, batch: Batch) -> jax.Array:
    def of_sequence(sequence: Batch) -> jax.Array:
        return loss_of(model, jax.tree.map(lambda x: x[None], sequence))

    return jax.lax.map(of_sequence, batch, batch_size=max(1, 512 // batch.tokens.shape[1])).mean()


@dataclasses.dataclass(eq=False)
class Stepper:
    abstract: Llama  # The model, with shapes in place of its parameters.
    tx: optax.GradientTransformation
    trained: Any = nnx.Param  # The kind of variable. The others are frozen, and have no state.
    micro_batches: int = 1
    max_norm: float | None = None
    has_masters: bool = True
    # For `Layerwise`, what lives in the host's memory: None, "state" or "all".
    offload: str | None = None

    def init(self, model: Llama) -> tuple[Any, Any]:
        """The changing and the frozen tree of a new run."""
        raise NotImplementedError

    def step(self, changing: Any, frozen: Any, batch: Batch) -> tuple[Any, tuple[jax.Array, ...]]:
        """The new changing tree, and the loss and the gradients' norm."""
        raise NotImplementedError

    def model(self, changing: Any, frozen: Any) -> Llama:
        raise NotImplementedError

    def residuals(self, changing: Any) -> dict[Any, nnx.Variable]:
        """The variables that hold the residuals of the masters, by the paths of their weights."""
        raise NotImplementedError

    def weights(self, changing: Any) -> dict[Any, nnx.Variable]:
        """The variables that hold the trained weights, by their paths in the model."""
        raise NotImplementedError

    @functools.cached_property
    def shapes(self) -> tuple[Any, Any]:
        """Those of the changing and the frozen tree."""
        return jax.eval_shape(self.init, self.abstract)

    def layout(self, mesh: AnyMesh) -> tuple[Any, Any]:
        """For each array of the two trees, its devices and its kind of memory."""
        return common.shardings(self.shapes, mesh)

    def placed_shapes(self, mesh: AnyMesh) -> tuple[Any, Any]:
        return common.placed(self.shapes, self.layout(mesh))

    def trace(self, sequences: int, length: int, mesh: AnyMesh) -> jax.stages.Traced:
        """Works from shapes alone, so it needs neither memory nor the weights."""
        dtypes = jnp.int32, jnp.int32, jnp.float32
        batch = [jax.ShapeDtypeStruct((sequences, length), dtype) for dtype in dtypes]
        by_sequence, layout = NamedSharding(mesh, PartitionSpec("data")), self.layout(mesh)
        step = jax.jit(
            self.step,
            in_shardings=(*layout, by_sequence),
            out_shardings=(layout[0], None),
            donate_argnums=0,
        )
        return step.trace(*self.placed_shapes(mesh), Batch._make(batch))


class Standard(Stepper):
    """Takes all gradients, and then steps with `nnx.Optimizer`."""

    def init(self, model: Llama) -> tuple[Any, Any]:
        self._graph, *trees = self._split(model, nnx.Optimizer(model, self.tx, wrt=self.trained))
        return tuple(trees)

    def step(self, changing: Any, frozen: Any, batch: Batch) -> tuple[Any, tuple[jax.Array, ...]]:
        model, optimizer = nnx.merge(self._graph, changing, frozen)
        params = nnx.state(model, self.trained)
        loss, grads = self._loss_and_gradients(model, batch)
        norm = optax.tree.norm(optax_lamb.tree_norms(grads))
        if self.max_norm:
            grads, _ = optax_lamb.rescale_and_clip(max_norm=self.max_norm).update(grads, ())
        if not self.has_masters:  # The state of an Optax optimizer would take on a wider dtype.
            grads = optax.tree.cast_like(grads, params)
        optimizer.update(model, grads)
        return self._split(model, optimizer)[1], (loss, norm)

    def model(self, changing: Any, frozen: Any) -> Llama:
        return nnx.merge(self._graph, changing, frozen, copy=True)[0]

    def residuals(self, changing: Any) -> dict[Any, nnx.Variable]:
        pairs = nnx.to_flat_state(changing[1])
        return {path[path.index("residual") + 1 :]: x for path, x in pairs if "residual" in path}

    def weights(self, changing: Any) -> dict[Any, nnx.Variable]:
        return dict(nnx.to_flat_state(changing[0]))

    def _split(self, model: Llama, optimizer: nnx.Optimizer) -> Any:
        return nnx.split((model, optimizer), nnx.Any(self.trained, nnx.OptState), ...)

    def _loss_and_gradients(self, model: Llama, batch: Batch) -> tuple[jax.Array, Any]:
        graph, params, *rest = nnx.split(model, self.trained, ...)

        @jax.value_and_grad
        def of_part(params: Any, part: Batch) -> jax.Array:
            return loss_of(nnx.merge(graph, params, *rest, copy=True), part)

        if self.micro_batches == 1:
            return of_part(params, batch)
        parts = jax.tree.map(lambda x: jnp.stack(jnp.split(x, self.micro_batches)), batch)
        zeros = optax.tree.zeros_like((0.0, params), jnp.float32)
        total, _ = jax.lax.scan(
            lambda x, part: (optax.tree.add(x, of_part(params, part)), None), zeros, parts
        )
        mean: Any = optax.tree.scale(1 / self.micro_batches, total)
        return mean


class Layerwise(Stepper):
    """Steps each layer during the backward pass, and so never holds all gradients."""

    def init(self, model: Llama) -> tuple[Any, Any]:
        params = _shared_and_layers(nnx.state(model))
        tokens = jnp.zeros((self.micro_batches, 1), jnp.int32)  # Any batch shows it the layers.
        return (params, self._trainer.init(params, Batch(tokens, tokens, 1.0 * tokens))), ()

    def step(self, changing: Any, frozen: Any, batch: Batch) -> tuple[Any, tuple[jax.Array, ...]]:
        params, state, report = self._trainer.step(*changing, batch)
        return (params, state), (report.loss, report.grad_norm)

    def model(self, changing: Any, frozen: Any) -> Llama:
        (shared, layers), _ = changing
        return nnx.merge(nnx.graphdef(self.abstract), shared, {"layers": layers}, copy=True)

    def residuals(self, changing: Any) -> dict[Any, nnx.Variable]:
        shared, layers = (optax.tree.get(state, "residual") for state in changing[1])
        return _by_path(shared[0], layers[1])

    def weights(self, changing: Any) -> dict[Any, nnx.Variable]:
        return _by_path(*changing[0])

    def layout(self, mesh: AnyMesh) -> tuple[Any, Any]:
        params, state = self.shapes[0]
        params = common.shardings(params, mesh, self.offload == "all")
        return (params, common.shardings(state, mesh, bool(self.offload))), ()

    @functools.cached_property
    def _trainer(self) -> Any:
        return optax_lamb.layerwise(
            self.tx,
            lambda params, batch: loss_of(self.model((params, None), ()), batch),
            micro_batches=self.micro_batches,
            max_norm=self.max_norm,
            offload=bool(self.offload),
        )


def _shared_and_layers(params: nnx.State) -> tuple[nnx.State, nnx.State]:
    """The parameters as the checkpoints of a run keep them."""
    return nnx.State({k: x for k, x in params.items() if k != "layers"}), params["layers"]


def _by_path(shared: nnx.State, layers: nnx.State) -> dict[Any, nnx.Variable]:
    pairs = nnx.to_flat_state(nnx.State({**shared, "layers": layers}))
    return {path: variable for path, variable in pairs if variable is not None}
