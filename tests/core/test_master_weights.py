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
    assert_close,
    assert_same_bits,
    gradients,
    masters,
    random_tree,
    run,
)

LARGE = {"kernel": (512, 512), "bias": (512,), "odd": (33, 5)}


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("update_dtype", [None, F32])
@pytest.mark.parametrize("dither", [True, False])
def test_the_master_equals_an_fp32_run_bit_for_bit(dither, dtype, update_dtype, arrangement):
    """Adding a given step is one rounding, so no choice of the compiler excuses a difference."""
    params = random_tree(0, dtype, LARGE, scale=0.02)
    steps = [random_tree(i, F32, LARGE, scale=10.0 ** -(1 + i % 6)) for i in range(1, 25)]
    tx = ol.with_master_weights(optax.identity(), update_dtype=update_dtype, dither=dither)
    result, (wanted, _) = (
        run(tx, params, steps),
        run(optax.identity(), optax.tree.cast(params, F32), steps),
    )
    assert_same_bits(masters(result), wanted)
    if update_dtype is not None and not dither:
        assert_same_bits(result[0], jax.tree.map(lambda x: np.asarray(x).astype(dtype), wanted))


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("name", ["lamb", "sgd", "adamw"])
def test_the_master_follows_an_fp32_optimizer(name, dtype):
    tx = OPTIMIZERS[f"{name}-float32"](0.003)
    params, grads = random_tree(0, dtype, LARGE), gradients(3, dtype, LARGE) * 20
    wanted, _ = run(tx, optax.tree.cast(params, F32), optax.tree.cast(grads, F32))
    # One wrongly predicted landing, in 16 million, would be an error of 1e-4 or more.
    assert_close(masters(run(tx, params, grads)), wanted, 1e-6)


@pytest.mark.parametrize("update_dtype", [None, F32])
def test_a_step_that_cancels_all_but_the_last_bit_keeps_that_bit(update_dtype):
    """In float32, the distance from 1 to the last master is 1, which would land on zero."""
    tx = ol.with_master_weights(optax.identity(), update_dtype=update_dtype)
    steps = [np.float32([-(2.0**-24)]), np.float32([-1])]
    assert masters(run(tx, np.ones(1, BF16), steps)) == -(2.0**-24)


def test_several_steps_in_one_program_keep_their_roundings():
    tx = ol.with_master_weights(optax.identity())
    params, steps = random_tree(0, BF16, LARGE), gradients(3, F32, LARGE)
    fused = jax.jit(lambda p, s: masters(run(tx, p, s, compiler=lambda f: f)))(params, steps)
    assert_same_bits(fused, masters(run(tx, params, steps)))


def test_split_is_lossless_for_bf16_with_float32_updates(arrangement):
    tie, tiny = 2.0**-8, 2.0**-23
    edges = [0, 1, 1 + tie, 1 + 3 * tie, 1 + tie - tiny, 1 + tie + tiny, 2 - tie, 2 - tiny, 2]
    edges += [2 + 2 * tiny, 1 - tie / 2, 0.5, 2.0**-12, 77.7]
    edges = np.float32(edges + [-x for x in edges])
    start, end = (x.ravel() for x in np.meshgrid(edges, edges))
    params = jnp.asarray(start, BF16)
    steps = [start - params.astype(F32), end - start, start - end]
    steps += [random_tree(i, F32, {"x": start.shape}, 10.0**-i)["x"] for i in range(8)]
    found = {}
    for storage in ("split", "float32"):
        tx = ol.with_master_weights(
            optax.identity(), storage=storage, update_dtype=F32, dither=False
        )
        found[storage] = [masters(run(tx, params, steps[:n])) for n in (1, 2, 3, len(steps))]
    assert_same_bits(found["split"], found["float32"])
    np.testing.assert_array_equal(found["split"][0], start)


@pytest.mark.parametrize("scale", [1e-6, 1.0])
@pytest.mark.parametrize(("dtype", "bits"), [(BF16, 8), (F16, 11)])
@pytest.mark.parametrize("update_dtype", [None, F32])
def test_what_split_loses(dtype, bits, update_dtype, scale):
    """At most one rounding of the update, and half of 2**-37 among float16's subnormals."""
    params, step = random_tree(0, dtype, LARGE, scale), random_tree(1, F32, LARGE, scale / 10)
    tx = ol.with_master_weights(
        optax.identity(), storage="split", update_dtype=update_dtype, dither=False
    )
    found = masters(run(tx, params, [step]))["kernel"]
    error = np.abs(found - (params["kernel"].astype(F32) + step["kernel"]))
    allowed = 0 if update_dtype else 2.0 ** (1 - bits) * np.abs(step["kernel"])
    assert (error <= allowed + (2.0**-38 if dtype == F16 else 0)).all()


@pytest.mark.parametrize(
    ("name", "size"),
    {
        "lamb-float32": 12,
        "lamb-split": 10,
        "lamb-stochastic": 4,
        "lamb-split8": 3,
        "own-adamw": 12,
        "own-adamw-packed2": 2,
        "sgd-split8": 5,
        "sgd-float32": 8,
        "sgd-split": 6,
        "sgd-stochastic": 2,
    }.items(),
)
def test_state_bytes(name, size):
    state = OPTIMIZERS[name](0.1).init(jnp.ones(1000, BF16))
    assert sum(x.nbytes for x in jax.tree.leaves(state)) // 1000 == size


def test_full_precision_leaves_have_no_residual():
    assert jax.tree.leaves(ol.lamb(0.1).init(random_tree(0)).residual) == []


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"master_weights": "split8"}, "storage='split8'"),
        ({"master_weights": "stochastic"}, "storage='stochastic'"),
        ({"master_weights": None}, "storage=None"),
        ({"update_dtype": jnp.float32}, "update_dtype='float32'"),
    ],
)
@pytest.mark.parametrize("factory", [ol.lamb, ol.adamw, ol.momentum_sgd])
@pytest.mark.filterwarnings("error")
def test_an_option_that_the_wrapper_overrides_gets_a_warning(factory, options, remedy):
    inner, params = optax.chain(factory(1e-3, **options), optax.scale(0.5)), jnp.ones(2, BF16)
    with pytest.warns(UserWarning, match=f"`{next(iter(options))}=.*Give that `{remedy}`"):
        ol.with_master_weights(inner).init(params)

    mended = {"storage" if k == "master_weights" else k: x for k, x in options.items()}
    ol.with_master_weights(inner, **mended).init(params)
    ol.with_master_weights(factory(1e-3), **mended).init(params)
    ol.with_master_weights(inner).init(params.astype(jnp.float32))  # It has no masters at all.
    inner.init(params)
