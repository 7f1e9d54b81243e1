"""`streamed` gives what the function gives. `tests/h100` checks what a GPU holds meanwhile."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

import optax_lamb as ol
from helpers import BF16, assert_close
from layered_model import WORDS, as_list, batches, first, layer, loss_fn, model, through

(BATCH,) = batches(1)
each_layout = pytest.mark.parametrize("arranged", [lambda x: x, as_list], ids=["scan", "list"])


def on_host(tree):
    return jax.device_put(tree, jax.memory.Space.Host)


def assert_agrees(function, weights, *args, place=on_host):
    found = jax.jit(ol.streamed(function))(place(weights), *args)
    assert_close(found, jax.jit(function)(weights, *args), 1e-5)
    assert {x.sharding.memory_kind for x in jax.tree.leaves(found)} == {"device"}
    return found


@each_layout
@pytest.mark.parametrize("place", [on_host, lambda x: (x[0], on_host(x[1])), lambda x: x])
def test_any_part_of_the_weights_may_be_on_the_host(arranged, place):
    assert_agrees(loss_fn, arranged(model(BF16)), BATCH, place=place)


@each_layout
def test_it_runs_without_jit_and_takes_keywords_flags_and_a_batch_on_the_host(arranged):
    def function(params, *, is_doubled, batch):
        return {"loss": loss_fn(params, batch) * (2 if is_doubled else 1), "nothing": None}

    params = arranged(model())
    found = ol.streamed(function)(on_host(params), is_doubled=True, batch=on_host(BATCH))
    assert_close(found, function(params, is_doubled=True, batch=BATCH), 1e-5)


def next_tokens(params, tokens, key):
    x = through(layer, params[1], first(params[0], {"tokens": jnp.stack([tokens, tokens], 1)}))
    return jax.random.categorical(key, x[:, 0] @ params[0]["embed"].T)


def generate_by_scan(params, tokens, key):
    def take_turn(tokens, key):
        return (tokens := next_tokens(params, tokens, key)), tokens

    return jax.lax.scan(take_turn, tokens, jax.random.split(key, 5))[1]


def generate_by_while(params, tokens, key):
    def take_turn(loop):
        count, tokens = loop
        return count + 1, next_tokens(params, tokens, jax.random.fold_in(key, count))

    return jax.lax.while_loop(lambda x: (x[1] != 0).all() & (x[0] < 9), take_turn, (0, tokens))


@each_layout
@pytest.mark.parametrize("generate", [generate_by_scan, generate_by_while])
def test_generation_fetches_the_layers_within_its_loop(arranged, generate):
    arguments = arranged(model()), jnp.arange(1, WORDS, 6), jax.random.key(0)
    assert_agrees(generate, *arguments)
    program = jax.make_jaxpr(ol.streamed(generate))(on_host(arguments[0]), *arguments[1:])
    assert "device_put" in str(program)
    assert "device_put" not in {x.primitive.name for x in program.eqns}


def test_a_cache_goes_through_the_scan_beside_the_layers():
    def decode(layers, cache, x):
        def take_turn(x, layer_and_cache):
            weights, cache = layer_and_cache
            return layer(weights, x + cache.mean(0)), cache.at[1].set(x)

        return jax.lax.scan(take_turn, x, (layers, cache))

    assert_agrees(decode, model()[1], jnp.ones((3, 4, 8)), jnp.ones(8))


def test_a_flax_model_with_dropout_and_a_callback_that_runs_once():
    rngs, seen = nnx.Rngs(0), []
    network = nnx.Sequential(*(nnx.Linear(4, 4, rngs=rngs) for _ in range(3)), nnx.Dropout(0.5))

    def predict(network, x, key):
        jax.debug.callback(seen.append, x)
        return network(x, rngs=nnx.Rngs(dropout=key))

    found = assert_agrees(predict, network, jnp.ones((6, 4)), jax.random.key(0))
    assert 0 < np.mean(found == 0) < 1 and len(seen) == 2  # The reference is the second.


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_on_a_mesh(axis_type):
    def function(layers, x):
        return through(lambda weights, x: jnp.tanh(x * weights.sum(0)), layers, x)

    with jax.set_mesh(jax.make_mesh((4,), ("x",), (axis_type,), devices=jax.devices("cpu")[:4])):
        layers = jax.device_put(model()[1]["kernel"], jax.P(None, None, "x"))
        assert_agrees(function, layers, jax.device_put(jnp.ones((2, 8)), jax.P(None, "x")))


def test_it_warns_if_a_large_model_comes_to_the_device_at_once():
    mesh = jax.sharding.AbstractMesh((1,), ("x",))
    host = jax.NamedSharding(mesh, jax.P(), memory_kind="pinned_host")
    matrix, x = jax.ShapeDtypeStruct((2**14, 2**14), BF16, sharding=host), np.ones(2**14, BF16)

    def function(layers, x):
        return through(jnp.dot, jax.tree.leaves(layers), x)

    jax.eval_shape(ol.streamed(function), [matrix] * 3, x)
    jax.eval_shape(ol.streamed(lambda layers: function(layers, x)), [matrix] * 3)
    with pytest.warns(UserWarning, match=r"brings 1\.6 GB of the 1\.6 GB.*a, b, c"):
        jax.eval_shape(ol.streamed(function), dict.fromkeys("abc", matrix), x)


def test_anything_but_a_function_is_refused():
    with pytest.raises(TypeError, match="`function` must be a function; got a dict"):
        ol.streamed({})
