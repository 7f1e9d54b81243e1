"""`adamw` against `optax.adamw`."""

import inspect

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_lamb as ol
from helpers import (
    BF16,
    F32,
    IS_OLDEST_OPTAX,
    assert_close,
    gradients,
    masters,
    random_tree,
    relative_distance,
    repeat,
    run,
)

SHAPES = {"kernel": (5, 7), "bias": (7,)}
EVERY_OPTION = {
    "learning_rate": optax.linear_schedule(0.1, 0.01, 5),
    "b1": 0.5,
    "b2": 0.9,
    "eps": 0.1,
    "eps_root": 0.01,
    "weight_decay": 0.5 if IS_OLDEST_OPTAX else optax.linear_schedule(0.5, 0.1, 5),
    "mask": {"kernel": True, "bias": False},
    "nesterov": True,
}


def test_it_starts_with_optaxs_arguments():
    ours, theirs = (
        [(x.name, x.default, x.kind) for x in inspect.signature(f).parameters.values()]
        for f in (ol.adamw, optax.adamw)
    )
    assert ours[: len(theirs)] == theirs


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (F32, {"learning_rate": 0.1}),
        (F32, {"learning_rate": None}),
        (F32, EVERY_OPTION),
        (jnp.complex64, EVERY_OPTION),
        (F32, EVERY_OPTION | {"mu_dtype": BF16}),  # Optax rounds `b1 * mu`, which is exact here.
    ],
)
def test_it_equals_optax(dtype, options):
    params, grads = random_tree(0, dtype, SHAPES), gradients(5, dtype, SHAPES)
    (found, state), (wanted, other) = (
        run(f(**options), params, grads) for f in (ol.adamw, optax.adamw)
    )
    assert_close((found, state.inner_state), (wanted, other[0]), 1e-5)
    types = (jax.tree.map(lambda x: x.dtype, x) for x in (state.inner_state, other[0]))
    assert next(types) == next(types)


def test_in_bf16_it_follows_float32_where_optax_stalls():
    params, grads = (random_tree(i, BF16, SHAPES) for i in range(2))
    wanted, _ = repeat(optax.adamw(1e-4), *optax.tree.cast((params, grads), F32), 100)
    found, control = (masters(repeat(f(1e-4), params, grads, 100)) for f in (ol.adamw, optax.adamw))
    assert relative_distance(found, wanted, params) < 1e-4
    assert relative_distance(control, wanted, params) > 0.5
