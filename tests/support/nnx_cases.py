"""The NNX runs that `saved_states/nnx-*` hold, before and after one more step."""

import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
from flax import nnx

import optax_lamb as ol


class Model(nnx.Module):
    """A half-precision and a float32 layer."""

    def __init__(self, sharding=None):
        init = nnx.initializers.lecun_normal()
        init = nnx.with_partitioning(init, sharding) if sharding else init
        self.half = nnx.Linear(4, 8, param_dtype=jnp.bfloat16, kernel_init=init, rngs=nnx.Rngs(0))
        self.full = nnx.Linear(8, 8, kernel_init=init, rngs=nnx.Rngs(1))


TX = ol.lamb(0.01, weight_decay=0.1)
MUON = ol.with_master_weights(optax.contrib.muon(0.01), storage="split8", moment_dtype=jnp.bfloat16)


def build(sharding=None, tx=TX):
    model = Model(sharding)
    return model, nnx.Optimizer(model, tx, wrt=nnx.Param)


@nnx.jit
def step(model, optimizer):
    def loss(model):
        return sum(
            jnp.sum((x.kernel[...] + x.bias[...] - 1) ** 2) for x in (model.half, model.full)
        )

    optimizer.update(model, nnx.grad(loss)(model))


def resume_as_tunix_does(path, modules, mesh, **options):
    target = nnx.state(modules)
    args = ocp.checkpoint_utils.construct_restore_args(target, nnx.get_named_sharding(target, mesh))
    with ocp.PyTreeCheckpointer() as checkpointer:
        restored = checkpointer.restore(path, item=target, restore_args=args, **options)
    nnx.update(modules, restored)
