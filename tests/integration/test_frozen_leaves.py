"""Models of which only a part is trained."""

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_lamb as ol
from helpers import BF16, assert_close, assert_same_bits, masters, random_tree, run, stepper

FROZEN = {"base": True, "adapter": False}
ADAPTER = random_tree(0, BF16, {"adapter": (4, 8)})
quantized = pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float4_e2m1fn])


def frozen(tx):
    return optax.transforms.selective_transform(tx, freeze_mask=FROZEN)


def model(dtype):
    return ADAPTER | {"base": jnp.full((4, 8), 1.5, dtype)}


@quantized
def test_the_helpers_pass_over_a_frozen_quantized_leaf(dtype):
    params, tx = model(dtype), frozen(ol.lamb(0.01))
    (params, state), alone = run(tx, params, [params]), run(ol.lamb(0.01), ADAPTER, [ADAPTER])
    wanted = masters(alone) | {"base": model(dtype)["base"]}
    assert_same_bits(masters((params, state)), wanted)
    assert ol.trust_ratios(state, params) == ol.trust_ratios(*alone[::-1]) | {"base": 1}

    moved = wanted | {"adapter": wanted["adapter"] + 1e-4}
    assert_same_bits(masters(ol.set_master_params(state, params, moved)), moved)
    converted = ol.convert_state(state, params, frozen(ol.lamb(0.01, master_weights="split")))
    assert_same_bits(masters(converted), wanted)
    ol.check_saved_state((params, state), (params, tx.init(params)))
    assert ol.exclude_by_name("base")(params) == {"base": False, "adapter": True}
    assert_close(ol.tree_norms(params)["base"], 1.5 * 32**0.5)


@quantized
def test_the_check_passes_over_it_only_if_it_is_frozen(dtype):
    shapes = jax.eval_shape(lambda: model(dtype))
    ol.check_precision(frozen(ol.adamw(1e-4)), shapes)
    with pytest.raises(ValueError, match="Leaf 'adapter' loses steps"):
        ol.check_precision(frozen(optax.adamw(1e-4)), shapes)
    for tx in (ol.adamw(1e-4), optax.partition({True: optax.adam(1), False: ol.adamw(1)}, FROZEN)):
        with pytest.raises(TypeError, match=r"'base' is float.*optax.selective_transform"):
            ol.check_precision(tx, shapes)


@pytest.mark.parametrize("storage", ["float32", "split8"])
def test_a_leaf_that_a_later_transform_freezes_raises_no_alarm(storage):
    def stack(last):
        return optax.chain(ol.lamb(1e-3, master_weights=storage), optax.masked(last, FROZEN))

    ol.check_precision(stack(optax.set_to_zero()), model(BF16))
    with pytest.raises(ValueError, match="Leaf 'base' loses steps"):
        ol.check_precision(stack(optax.scale(0.01)), model(BF16))


def test_freezing_outermost_takes_no_state():
    def bytes_per_frozen_parameter(tx):
        def size(length):
            params = ADAPTER | {"base": jax.ShapeDtypeStruct((length,), BF16)}
            state = jax.tree.leaves(jax.eval_shape(tx.init, params))
            return sum(x.size * x.dtype.itemsize for x in state)

        return size(2) - size(1)

    assert bytes_per_frozen_parameter(frozen(ol.adamw(0.1))) == 0
    assert bytes_per_frozen_parameter(ol.with_master_weights(frozen(optax.adamw(0.1)))) == 4
    assert (
        bytes_per_frozen_parameter(optax.chain(optax.transforms.freeze(FROZEN), ol.adamw(0.1)))
        == 12
    )


@quantized
def test_loss_scaling_passes_over_a_frozen_quantized_leaf_whose_gradient_overflows(dtype):
    params, tx = model(dtype), ol.with_loss_scaling(frozen(ol.momentum_sgd(1.0)), initial_scale=4)
    grads = {"adapter": jnp.full((4, 8), 4, BF16), "base": jnp.full((4, 8), jnp.nan).astype(dtype)}
    found = masters(run(tx, params, [grads]))
    assert_same_bits(found, params | {"adapter": ADAPTER["adapter"].astype(jnp.float32) - 1})


def test_a_leaf_that_is_frozen_outermost_keeps_the_value_that_it_is_loaded_with():
    weights, tx = random_tree(0, shapes=dict.fromkeys(FROZEN, (64, 64))), frozen(ol.adamw(0.1))
    params = optax.tree.cast(weights, BF16)
    params, state = ol.set_master_params(tx.init(params), params, weights)
    assert_same_bits(run(tx, params, [params], state)[0]["base"], params["base"])


@pytest.mark.parametrize("dither", [True, False])
@pytest.mark.parametrize("storage", ["float32", "split", "split8", "stochastic"])
def test_so_do_leaves_and_elements_that_are_frozen_inside_the_wrapper(storage, dither):
    weights, is_trained = random_tree(0, shapes=dict.fromkeys(FROZEN, (64, 64))), jnp.eye(64) > 0
    weights["base"] = weights["base"].at[0].set(-0.0)
    by_element = optax.stateless_with_tree_map(lambda x, _: x * is_trained)
    inner = optax.chain(frozen(optax.adamw(0.1)), by_element)
    tx = ol.with_master_weights(inner, storage=storage, dither=dither)
    params = optax.tree.cast(weights, BF16)
    params, state = ol.set_master_params(tx.init(params), params, weights)
    after = run(tx, params, [params] * 2, state)
    assert_same_bits(
        (after[0]["base"], masters(after)["base"]),
        (params["base"], masters((params, state))["base"]),
    )
    assert ((after[0]["adapter"] != params["adapter"]) == is_trained).all()


def test_that_costs_the_trained_leaves_no_scratch_memory():
    params = dict.fromkeys(FROZEN, jax.ShapeDtypeStruct((256, 256), BF16))
    tx = ol.with_master_weights(frozen(optax.adamw(0.1)))
    step = jax.jit(stepper(tx), donate_argnums=(0, 1))
    program = step.lower(params, jax.eval_shape(tx.init, params), params).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * 256 * 256  # One float32 step.
