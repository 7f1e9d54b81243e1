import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_lamb as ol
import reference
from helpers import (
    BF16,
    F16,
    F32,
    IS_OLDEST_OPTAX,
    OPTIMIZERS,
    SHAPES,
    assert_close,
    gradients,
    masters,
    parts,
    random_tree,
    repeat,
    run,
)

# Small and large leaves, with and without an axis that the CPU cuts into runs.
MIXED = SHAPES | {"a": (130, 128), "b": (130, 128), "odd": (301, 33), "conv": (3, 3, 64, 17)}
MIXED |= {"vector": (128,), "long": (9001,), "uneven": (32, 16411), "empty": (0, 64)}


class TestVariants(chex.TestCase):
    @chex.all_variants(with_pmap=False)
    def test_one_step_equals_optax(self):
        params, grads = random_tree(0), random_tree(1)
        ours, theirs = ol.lamb(0.01, weight_decay=0.1), optax.lamb(0.01, weight_decay=0.1)
        updates, _ = self.variant(ours.update)(grads, ours.init(params), params)
        assert_close(updates, theirs.update(grads, theirs.init(params), params)[0])


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [("float32", 2e-6), ("complex64", 2e-6), ("float64", 1e-13), ("complex128", 1e-13)],
)
def test_replaces_optax_lamb(dtype, tolerance, x64):
    shapes = SHAPES | {"wide": (130, 128)}
    mask = {name: name != "bias" for name in shapes}
    decay = 0.1 if IS_OLDEST_OPTAX else lambda t: 0.1 * t  # It takes no schedule.
    arguments = optax.linear_schedule(0.02, 0.01, 5), 0.8, 0.99, 1e-5, 1e-9, decay, mask
    params, grads = random_tree(0, dtype, shapes), gradients(6, dtype, shapes)
    ours, state = run(ol.lamb(*arguments), params, grads)
    theirs, their_state = run(optax.lamb(*arguments), params, grads)
    assert_close((ours, state.inner_state[0]), (theirs, their_state[0]), tolerance)
    chex.assert_trees_all_equal_dtypes((ours, state.inner_state[0]), (theirs, their_state[0]))


@pytest.mark.parametrize(
    "arguments",
    [
        (None, 0.9, 0.999, 1e-6, 0.0, 0.1),
        tuple(jnp.array([x]) for x in (0.01, 0.9, 0.99, 1e-6, 1e-9, 0.1)),
        (lambda count: jnp.array([0.01]) * (count + 1),),
    ],
    ids=["no rate", "shape (1,)", "schedule of shape (1,)"],
)
def test_takes_what_optax_lamb_takes(arguments):
    shapes = {"kernel": (5, 7)}
    params, grads = random_tree(0, shapes=shapes), gradients(2, shapes=shapes)
    assert_close(*(run(f(*arguments), params, grads)[0] for f in (ol.lamb, optax.lamb)), 1e-5)


def test_without_a_rate_half_leaves_need_a_wrapper():
    one, chain = jnp.ones(2, BF16), optax.chain(ol.lamb(None), optax.scale(-1e-3))
    with pytest.raises(ValueError, match="Wrap the whole chain"):
        chain.init(one)
    found = masters(repeat(ol.with_master_weights(chain), one, one, 100))
    np.testing.assert_allclose(found, 0.90479, atol=1e-5)


@pytest.mark.parametrize("name", ["lamb-float32", "lamb-stochastic"])
def test_export_with_symbolic_shapes(name):
    tx = optax.chain(ol.rescale_and_clip(max_norm=1.0), OPTIMIZERS[name](0.1))
    step = jax.jit(lambda params, grads: masters(run(tx, params, [grads])))
    rows, columns = jax.export.symbolic_shape("rows, columns")
    shapes = {"kernel": (rows, columns), "table": (rows, 64)}
    abstract = {k: jax.ShapeDtypeStruct(shape, BF16) for k, shape in shapes.items()}
    inputs = [random_tree(i, BF16, {"kernel": (5, 7), "table": (5, 64)}) for i in (0, 1)]
    assert_close(jax.export.export(step)(abstract, abstract).call(*inputs), step(*inputs))


def mixed(seed):
    """The dtypes take turns, two leaves at a time, so that twins stay twins."""
    tree, dtypes = random_tree(seed, shapes=MIXED), [BF16, BF16, F32, F32, BF16, BF16, F16, F16]
    return {k: np.asarray(x).astype(dtypes[i % 8]) for i, (k, x) in enumerate(tree.items())}


@pytest.mark.parametrize("factory", [ol.lamb, parts])
def test_every_arrangement_follows_the_rule(factory, arrangement):
    params, *grads = map(mixed, range(5))
    result = run(factory(0.01, weight_decay=0.1), params, grads)
    found, ratios = jax.jit(lambda p, s: (masters((p, s)), ol.trust_ratios(s, p)))(*result)
    for name, w in params.items():
        wanted, ratio = reference.lamb(w, [g[name] for g in grads], 0.01, weight_decay=0.1)
        assert_close(found[name], wanted)
        assert_close(ratios[name], ratio, 2e-5)  # 1 - 0.999**t is formed in float32, as in Optax.


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="It names the CPU's schedule.")
def test_the_arrangements_are_different_programs(arrangement):
    tx, w = ol.lamb(0.1), jax.ShapeDtypeStruct((130, 128), F32)
    text = jax.jit(tx.update).lower(w, jax.eval_shape(tx.init, w), w).as_text()
    stages = {"native": "_run_leaf", "gpu": "_sum_rows", "tpu": "_sum_whole"}
    stages["plain"] = "_run_plainly"
    assert [name for name, stage in stages.items() if f"@{stage}" in text] == [arrangement]


def test_layer_axes_may_be_negative_and_in_any_order():
    params = grads = np.arange(1.0, 25).reshape(2, 3, 4)
    _, state = run(ol.lamb(0.1, layer_axes=(-1, 0)), params, [grads])
    assert_close(ol.trust_ratios(state, params), np.sqrt((params**2).mean(axis=1)), 2e-5)


def test_without_always_adapt_the_ratio_follows_the_mask_and_the_schedule():
    params = {"a": jnp.full(2, 4.0), "b": jnp.full(2, 4.0)}
    tx = ol.lamb(
        0.0, weight_decay=lambda t: 0.25 * t, mask={"a": True, "b": False}, always_adapt=False
    )
    for steps, ratio in ((1, 1.0), (2, 2.0)):
        _, state = repeat(tx, params, params, steps)
        assert_close(ol.trust_ratios(state, params), {"a": ratio, "b": 1.0}, 2e-5)


def test_global_clipping_equals_optax(arrangement):
    grads = random_tree(0, BF16, MIXED)
    ours = ol.rescale_and_clip(0.5, max_abs=1.0, max_norm=2.0)
    theirs = optax.chain(optax.scale(0.5), optax.clip(1.0), optax.clip_by_global_norm(2.0))
    wanted, _ = jax.jit(lambda x: theirs.update(optax.tree.cast(x, F32), theirs.init(x)))(grads)
    assert_close(jax.jit(ours.update)(grads, ours.init(grads))[0], wanted)


def test_clipping_keeps_a_small_gradient_and_a_complex_phase():
    tx = ol.rescale_and_clip(max_abs=1.0, max_norm=9.0)
    grads = [jnp.array([0.5, 0.0]), jnp.array([3 + 4j])]
    assert_close(tx.update(grads, tx.init(grads))[0], [grads[0], np.array([0.6 + 0.8j])])


def test_the_parts_take_the_options_of_lamb():
    shapes = {"stack": (3, 5), "small": (2,), "bias": (5,)}
    params, grads = random_tree(0, shapes=shapes), gradients(2, shapes=shapes)
    adam = {"b1": 0.5, "b2": 0.75, "eps": 0.1, "eps_root": 0.2}
    adam |= {"bias_correction": False, "grad_averaging": False}
    trust = {"weight_norm_bounds": (1.0, None), "ratio_bounds": (None, 1.2)}
    trust |= {"layer_axes": {"stack": 0, "small": None, "bias": None}}
    mask = ol.exclude_by_name("bias")
    chain = optax.chain(
        ol.scale_by_adam(**adam), ol.scale_by_trust_ratio(mask=mask, **trust), optax.scale(-0.1)
    )
    whole = ol.lamb(0.1, trust_mask=mask, **adam, **trust)
    assert_close(*(run(tx, params, grads)[0] for tx in (chain, whole)))


def test_one_nan_gradient_shows_in_the_whole_leaf_and_its_ratio():
    params, state = run(ol.lamb(0.1), np.ones(2), [np.array([1, np.nan])])
    assert np.isnan([*params, ol.trust_ratios(state, params)]).all()


@pytest.mark.parametrize("layer_axes", [None, 0])
def test_a_leaf_that_stops_adapting_logs_a_ratio_of_one(layer_axes):
    w = np.full((2, 2), 4.0)
    _, state = run(ol.lamb(0.1, layer_axes=layer_axes), w, [w])
    assert (ol.trust_ratios(state, w) > 3).all()
    _, state = run(ol.lamb(0.1, layer_axes=layer_axes, trust_mask=False), w, [w], state)
    assert (ol.trust_ratios(state, w) == 1).all()


def test_the_ratios_of_a_vmapped_state_need_a_vmapped_call():
    params = {"w": jnp.ones((3, 2))}
    state = jax.vmap(ol.lamb(0.1).init)(params)
    with pytest.raises(ValueError, match=r"jax.vmap\(trust_ratios\)"):
        ol.trust_ratios(state, params)
    assert jax.vmap(ol.trust_ratios)(state, params)["w"].shape == (3,)
