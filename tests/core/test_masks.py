import functools
import re
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optax_lamb as ol
from helpers import BF16, F32, assert_close, masters, run
from manual import ROOT

pytestmark = [pytest.mark.filterwarnings("error::UserWarning"), pytest.mark.effort("low")]
NAMED = {"block": {"dense": {"bias": 1.0, "kernel": 1.0}, "LayerNorm_0": {"scale": 1.0}}}


def excluded(mask, params):
    pairs = jax.tree.leaves_with_path(mask(params))
    return {jax.tree_util.keystr(p, simple=True, separator="/") for p, kept in pairs if not kept}


@pytest.mark.parametrize(
    "mask",
    [
        {"a": {"x": True, "y": True}, "b": {"x": False}},
        {"a": np.True_, "b": jnp.array(False)},
        lambda params: {name: name == "a" for name in params},
        ol.exclude_by_name("^b$"),
    ],
)
def test_masks_are_trees_prefixes_or_functions(mask):
    params = {"a": {"x": 1.0, "y": 1.0}, "b": {"x": 1.0}}
    tx = ol.momentum_sgd(1.0, weight_decay=0.5, mask=mask)
    after, _ = run(tx, params, [optax.tree.zeros_like(params)])
    assert after == {"a": {"x": 0.5, "y": 0.5}, "b": {"x": 1.0}}


@pytest.mark.parametrize("wrap", [lambda tx: tx, ol.with_master_weights], ids=["alone", "wrapped"])
def test_functions_see_the_users_dtypes(wrap):
    def is_half(params):
        return jax.tree.map(lambda x: x.dtype != F32, params)

    def axes(params):
        return jax.tree.map(lambda half: 0 if half else None, is_half(params))

    params = {"half": jnp.full(2, 4, BF16), "full": jnp.full(2, 4.0)}
    zeros = optax.tree.zeros_like(params)
    for factory in (ol.momentum_sgd, ol.lamb):
        result = run(wrap(factory(0.5, weight_decay=1.0, mask=is_half)), params, [zeros])
        assert_close(masters(result), {"half": np.full(2, 2), "full": np.full(2, 4)})
    _, state = run(wrap(ol.lamb(0.5, trust_mask=is_half, layer_axes=axes)), params, [params])
    assert_close(ol.trust_ratios(state, params), {"half": np.full(2, 4), "full": 1}, 2e-5)


def test_a_jitted_update_in_the_wrapper_is_traced_again_for_other_dtypes():
    """The wrapper gives it float32 masters both times."""
    is_half = functools.partial(jax.tree.map, lambda x: x.dtype != F32)
    inner = ol.momentum_sgd(0.5, weight_decay=1.0, mask=is_half)
    tx = ol.with_master_weights(inner._replace(update=jax.jit(inner.update)))
    for dtype, wanted in [(BF16, 2), (F32, 4), (BF16, 2)]:
        params = jnp.full(2, 4, dtype)
        assert (run(tx, params, [0 * params])[0] == wanted).all()


@pytest.mark.parametrize("pattern", ["^bias$", "block/dense/bias", "dense/b", "^block/.*/bias$"])
def test_a_pattern_matches_a_key_or_the_path(pattern):
    assert excluded(ol.exclude_by_name(pattern), NAMED) == {"block/dense/bias"}


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        (("bias", "norm"), "'norm' misses 'block/LayerNorm_0/scale' only by letter case"),
        (("layer_norm",), "'layer_norm' misses 'block/LayerNorm_0/scale'"),
        (("LayerNorm0",), "misses 'block/LayerNorm_0/scale'"),
        (("gamma", "(?P<a_b>beta)[_]"), "excludes nothing.*'block/dense/kernel'"),
    ],
)
def test_a_likely_mistake_warns_and_names_the_leaves(patterns, message):
    with pytest.warns(UserWarning, match=message) as caught:
        found = excluded(ol.exclude_by_name(*patterns), NAMED)
    assert len(caught) == 1
    assert "block/LayerNorm_0/scale" not in found


def test_no_warning_for_a_leaf_that_another_pattern_or_group_has():
    labels = {"block": {"dense": {"bias": "b", "kernel": "a"}, "LayerNorm_0": {"scale": "b"}}}
    tx = ol.lamb(0.1, mask=ol.exclude_by_name("bias", "norm", "scale", "embedding"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        optax.tree.map_params(tx, lambda x: x, tx.init(NAMED))
        optax.partition({"a": tx, "b": optax.sgd(0.1)}, labels).init(NAMED)
    assert not caught


def test_the_readmes_mask_leaves_flax_only_its_matrices():
    call = re.search(r"exclude_by_name\(.*?\"\)", (ROOT / "README.md").read_text(encoding="utf-8"))
    mask, rngs = eval(call[0], vars(ol)), nnx.Rngs(0)
    linen = nn.Sequential([nn.Dense(2), nn.LayerNorm(), nn.RMSNorm(), nn.GroupNorm(1)])
    layers = {"ln": nnx.LayerNorm(2, rngs=rngs), "upscale": nnx.Linear(2, 2, rngs=rngs)}
    for params in (jax.eval_shape(linen.init, rngs(), jnp.ones((1, 2))), nnx.state(layers)):
        assert jax.tree.leaves(mask(params)) == [x.ndim == 2 for x in jax.tree.leaves(params)]
