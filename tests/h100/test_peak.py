"""The peak memory of `layerwise` on an H100, at a size that compiles quickly."""

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_lamb as ol
from benchmarks.counts import compiled
from benchmarks.decoder import STACKINGS, Decoder, Run
from helpers import F32
from layered_model import through
from support import fitting

# One sequence's input of a layer, as a share of that layer's weights.
SAVED_INPUTS = 256 * 1024 / (4 * 1024 * 1024 + 3 * 1024 * 4096)


def scratch_in_gradients(stacking, **options):
    """The peak beyond the parameters and the state, as a share of a tree of bf16 gradients."""
    depth = 6 if stacking == "list" else 64
    run = Run(Decoder(2**12, 1024, 4096, depth, stacking), length=256, **options)
    params, state, _ = run.arguments()
    peak = fitting.peak_of(compiled.compile_with_host_memory(run.trace()))
    return (peak - fitting.size_of((params, state))) / fitting.size_of(params), depth


@pytest.mark.parametrize("stacking", STACKINGS)
def test_it_holds_the_gradients_of_a_few_layers_where_the_standard_step_holds_all(stacking, h100):
    found, depth = scratch_in_gradients(stacking, max_norm=1.0)
    assert found < 4 / depth + SAVED_INPUTS
    assert scratch_in_gradients(stacking, max_norm=1.0, is_layerwise=False)[0] > 0.9


@pytest.mark.parametrize("stacking", STACKINGS)
def test_so_it_does_with_micro_batches(stacking, h100):
    found, depth = scratch_in_gradients(stacking, sequences=4)
    assert found < 6 / depth + 4 * SAVED_INPUTS  # The sums of the gradients are float32.


def test_on_a_mesh_it_gathers_only_a_few_layers_of_a_list(h100):
    def loss(layers, x):
        return through(lambda weights, x: jnp.tanh(x @ weights["kernel"]), layers, x).sum()

    def spec(name, shape):
        return jax.P(("x", "y")) if len(shape) == 2 else jax.P()

    layers = [{"kernel": jax.ShapeDtypeStruct((4096, 4096), F32)}] * 16
    x = jax.ShapeDtypeStruct((8 * 4096, 4096), F32)
    trainer = ol.layerwise(optax.sgd(0.1), loss, max_norm=1.0)
    arguments = layers, jax.eval_shape(trainer.init, layers, x), x
    step = jax.jit(trainer.step, donate_argnums=0)
    program = compiled.compile_for("h100", step, arguments, spec, **compiled.WITH_CUBLAS)
    # A gathered layer is as large as one device's input of a layer, of which 16 are saved.
    assert "all-gather" in program.as_text()
    assert program.memory_analysis().temp_size_in_bytes < (16 + 8) * 4096 * 4096 * 4
