"""What Optax expects of any optimizer, for each optimizer and storage in `OPTIMIZERS`."""

import functools
import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_lamb as ol
from helpers import (
    BF16,
    F16,
    F32,
    OPTIMIZERS,
    STORAGES,
    assert_close,
    assert_same_bits,
    dtype_for,
    gradients,
    masters,
    parts,
    random_tree,
    run,
    stepper,
)

RATE, SMALL = 0.125, {"kernel": (3, 4), "bias": (4,)}


class Case:
    def __init__(self, name):
        self.name, self.make, self.dtype = name, OPTIMIZERS[name], dtype_for(name)
        self.params, self.grads = random_tree(0, self.dtype, SMALL), gradients(2, self.dtype, SMALL)
        self.tx = self.make(RATE)
        self.result = run(self.tx, self.params, self.grads)

    def assert_plain_result(self, result, names=tuple(SMALL)):
        readers = [ol.master_params]
        if self.name.startswith(("lamb", "parts", "scaled")):
            readers.append(ol.trust_ratios)
        for read in readers:
            found, wanted = (read(state, params) for params, state in (result, self.result))
            assert_close([found[name] for name in names], [wanted[name] for name in names])


# Optimizers share the storages' code, so every storage under `lamb` stands for these.
REPEATS = {f"{name}-{storage}" for name in ("sgd", "adamw") for storage in STORAGES[1:]}
REPEATS -= {"sgd-stochastic"}  # Its trace has 16 bits.


@pytest.fixture(scope="module", params=[name for name in OPTIMIZERS if name not in REPEATS])
def case(request):
    return Case(request.param)


def test_keywords_extra_arguments_and_strict_promotion(case):
    assert isinstance(case.tx, optax.GradientTransformationExtraArgs)
    state = case.tx.init(case.params)
    with (
        jax.numpy_dtype_promotion("standard" if case.name.startswith("adamw") else "strict"),
        jax.numpy_rank_promotion("raise"),
    ):
        found = jax.eval_shape(case.tx.update, case.grads[0], state, params=case.params, value=1.0)
    chex.assert_trees_all_equal_shapes_and_dtypes(found, (case.params, state))


def test_schedules(case):
    tx = case.make(lambda count: jnp.where(count < 2, RATE, jnp.nan))
    case.assert_plain_result(run(tx, case.params, case.grads))


def test_inject_hyperparams(case):
    tx = optax.inject_hyperparams(lambda rate: case.make(rate), hyperparam_dtype=F32)(rate=9.0)
    state = optax.tree.set(tx.init(case.params), rate=jnp.float32(RATE))
    case.assert_plain_result(run(tx, case.params, case.grads, state))


def test_multi_steps(case):
    doubled = [grad for grad in case.grads for _ in range(2)]
    tx = optax.MultiSteps(case.tx, 2)
    if case.name == "scaled":  # Loss scaling belongs outside.
        tx = ol.with_loss_scaling(optax.MultiSteps(ol.lamb(RATE), 2), initial_scale=4.0)
    case.assert_plain_result(run(tx, case.params, doubled))


def test_apply_if_finite(case):
    grads = [case.grads[0], optax.tree.full_like(case.params, jnp.nan), case.grads[1]]
    case.assert_plain_result(run(optax.apply_if_finite(case.tx, 3), case.params, grads))


def test_masked(case):
    tx = optax.masked(case.tx, {"kernel": True, "bias": False})
    case.assert_plain_result(run(tx, case.params, case.grads), ["kernel"])


def test_partition(case):
    tx = optax.partition(dict.fromkeys(["a", "b", "unused"], case.tx), {"kernel": "a", "bias": "b"})
    case.assert_plain_result(run(tx, case.params, case.grads))


def test_map_params(case):
    state = case.result[1]
    marked = optax.tree.map_params(case.tx, lambda _: "param", state)
    for before, after in zip(jax.tree.leaves(state), jax.tree.leaves(marked), strict=True):
        assert isinstance(after, str) == (before.shape in SMALL.values())


def test_init_on_shapes_alone(case):
    shapes = jax.eval_shape(lambda: case.params)
    assert_same_bits(case.tx.init(shapes), jax.jit(case.tx.init)(case.params))
    chex.assert_trees_all_equal_shapes_and_dtypes(
        jax.eval_shape(case.tx.init, shapes), case.result[1]
    )


def test_types_never_change_and_nothing_recompiles(case):
    traces, step = [], stepper(case.tx)

    def conditional(params, state, grads):
        traces.append(1)
        return jax.lax.cond(
            grads["bias"][0] < 99, step, lambda p, s, _: (p, s), params, state, grads
        )

    wide = optax.tree.cast(case.grads, F32)
    case.assert_plain_result(
        run(case.tx, case.params, wide, compiler=lambda _: jax.jit(conditional))
    )
    assert len(traces) == 1


def test_vmap_over_the_rate(case):
    def train(rate):
        return run(case.make(rate), case.params, case.grads, compiler=jax.jit)

    both = jax.vmap(train)(jnp.array([0.0, RATE]))
    assert_same_bits(jax.tree.map(lambda x: x[0], both[0]), case.params)
    case.assert_plain_result(jax.tree.map(lambda x: x[1], both))


def test_gradient_through_an_update(case):
    """A first step is proportional to the rate. A long one dwarfs the rounding of the weight."""

    def weight(rate):
        return masters(run(case.make(rate), case.params, case.grads[:1]))["bias"][0]

    value, slope = jax.jit(jax.value_and_grad(weight))(256.0)
    np.testing.assert_allclose(256 * slope, value - float(case.params["bias"][0]), rtol=0.03)


@pytest.mark.parametrize("factory", [ol.lamb, ol.adamw, ol.momentum_sgd])
def test_every_number_can_be_injected(factory):
    options = {"weight_decay": 0.125, "master_weights": "stochastic", "key": 3}
    options |= (
        {"moment_dtype": "packed2", "b1": 0.875, "b2": 0.984375} if factory is ol.adamw else {}
    )
    params, grads = random_tree(0, BF16), gradients(2, BF16)
    injected = optax.inject_hyperparams(factory, hyperparam_dtype=F32)(RATE, **options)
    assert_same_bits(
        run(injected, params, grads)[0], run(factory(RATE, **options), params, grads)[0]
    )


def test_extra_arguments_reach_the_inner_optimizer():
    inner = optax.GradientTransformationExtraArgs(
        lambda _: (), lambda grads, state, params, *, gain, **_: (gain * grads, state)
    )
    tx, one = ol.with_loss_scaling(ol.with_master_weights(inner), initial_scale=1), jnp.ones(1, F16)
    assert tx.update(one, tx.init(one), one, gain=3.0)[0] == 3


def test_readers_work_under_jit_across_different_optimizers():
    shapes = {"stack": (3, 4), "kernel": (4, 4), "bias": (4,)}
    params, grads = random_tree(0, BF16, shapes), gradients(2, BF16, shapes)
    optimizers = {
        "stack": ol.lamb(0.1, layer_axes=0, master_weights="split"),
        "kernel": parts(0.1),
        "bias": ol.momentum_sgd(0.1),
    }
    tx = optax.partition(
        optimizers | {"unused": ol.lamb(0.1, layer_axes=0)}, {name: name for name in shapes}
    )
    after, state = run(ol.with_loss_scaling(tx, initial_scale=1), params, grads)
    found, ratios = (jax.jit(f)(state, after) for f in (ol.master_params, ol.trust_ratios))
    assert (ol.loss_scale(state), ratios["bias"]) == (1, 1)
    for name, alone in optimizers.items():
        result = run(alone, params[name], [g[name] for g in grads])
        assert_close(found[name], masters(result))
        if name != "bias":
            assert_close(ratios[name], ol.trust_ratios(result[1], result[0]))


def test_map_params_with_layer_axes_and_a_second_tree():
    tx, params = ol.lamb(0.1, layer_axes=0), random_tree(0, BF16, SMALL)
    named = optax.tree.map_params(tx, lambda _, name: name, tx.init(params), {k: k for k in SMALL})
    assert named.residual == optax.tree.get(named, "mu") == {"kernel": "kernel", "bias": "bias"}


def test_derivatives_equal_optax_lamb(arrangement):
    shapes = {"wide": (130, 128)} | {f"bias{i}": (4,) for i in range(9)}
    params, grads = random_tree(0, shapes=shapes), gradients(2, shapes=shapes)

    def derivative(factory):
        def loss(params):
            after, _ = run(factory(0.1, eps_root=1e-4, weight_decay=0.1), params, grads)
            return optax.tree.vdot(after, grads[0])

        return jax.jit(jax.grad(loss))(params)

    assert_close(derivative(ol.lamb), derivative(optax.lamb), 1e-5)


@pytest.mark.parametrize("name", ["lamb", "adamw", "scale_by_adam", "scale_by_trust_ratio"])
def test_a_name_that_optax_has_too_takes_its_arguments_and_defaults(name):
    ours, theirs = (inspect.signature(getattr(x, name)).parameters.values() for x in (ol, optax))
    ours, theirs = ([(x.name, x.kind, x.default) for x in found] for found in (ours, theirs))
    assert ours[: len(theirs)] == theirs


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("scale_by_adam", {}),
        ("scale_by_adam", {"nesterov": True, "mu_dtype": jnp.float32}),
        ("scale_by_trust_ratio", {"trust_coefficient": 0.01, "eps": 1e-7}),
        ("scale_by_trust_ratio", {"min_norm": 2.0}),
    ],
)
def test_a_part_gives_the_results_of_its_namesake(name, options):
    params = random_tree(0) | {"bias": jnp.zeros(7)}
    grads = [optax.tree.scale(1e-7, x) for x in gradients(3)]

    def last_update(tx):
        state = tx.init(params)
        for grad in grads:
            updates, state = jax.jit(tx.update)(grad, state, params)
        return updates

    assert_close(*(last_update(getattr(x, name)(**options)) for x in (ol, optax)), 1e-5)


@pytest.mark.parametrize("factory", [functools.partial(ol.adamw, 0.1), ol.scale_by_adam])
def test_moment_dtype_overrules_mu_dtype(factory):
    params = random_tree(0)
    assert optax.tree.get(factory(mu_dtype=BF16).init(params), "mu")["bias"].dtype == BF16
    both, one = (factory(moment_dtype="packed2", mu_dtype=x) for x in (BF16, None))
    assert_same_bits(*(run(tx, params, [params]) for tx in (both, one)))
