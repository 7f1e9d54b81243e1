"""Sums of squares against float64, on awkward shapes and at the ends of the range."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import optax_lamb as ol
from helpers import BF16, F16, F32, assert_close, random_tree
from reference import f64

AWKWARD = {
    "tall": (100_003, 30),
    "wide": (3, 1_000_003),
    "prime": (1_000_003,),
    "long axes": (131, 127, 137),
    "many axes": (7,) * 7,
    "small": (31, 31, 7),
    "even": (32, 64, 32, 32),
}
TOLERANCE = 2e-5


def norm(x):
    return np.linalg.norm(f64(x).ravel())


def assert_right_norms(weights, grads):
    """A first step has the length of the weight. Its direction is nearly constant in magnitude,
    which is the hardest case for a running sum: every addition rounds the same way.
    """
    tx, clip = ol.lamb(1.0), ol.rescale_and_clip(max_norm=1.0)

    @jax.jit
    def measure(w, g):
        return tx.update(g, tx.init(w), w)[0], ol.tree_norms(w), clip.update(w, clip.init(w))[0]

    steps, norms, clipped = measure(weights, grads)
    wanted = jax.tree.map(norm, weights)
    assert_close((jax.tree.map(norm, steps), norms), (wanted, wanted), TOLERANCE)
    assert_close(norm([norm(x) for x in clipped.values()]), 1.0, TOLERANCE)


def test_norms_of_awkward_shapes(arrangement):
    if arrangement == "plain" and jax.__version_info__ < (0, 10):
        pytest.skip("This CPU compiler's own sums are too rough. A CPU never takes this order.")
    weights = {name: np.full(shape, 0.7, np.float32) for name, shape in AWKWARD.items()}
    assert_right_norms(weights, random_tree(0, shapes=AWKWARD))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_norms_of_long_shards(kind, arrangement):
    mesh = jax.make_mesh((2,), ("x",), (kind,), devices=jax.devices("cpu")[:2])
    trees = [random_tree(i, shapes={"even": (65_536, 64), "odd": (100_006, 30)}) for i in (0, 1)]
    with jax.set_mesh(mesh):
        assert_right_norms(*jax.device_put(trees, NamedSharding(mesh, P("x"))))


def test_norms_of_long_layers(arrangement):
    stack = np.full((50_021, 2, 33), 0.7, np.float32)
    found = jax.jit(lambda x: ol.tree_norms(x, layer_axes=1))(stack)
    assert_close(found, np.full(2, norm(stack[:, 0])), TOLERANCE)


def test_the_operator_sums_many_axes_accurately():
    w = jnp.full(AWKWARD["many axes"], 0.7)
    after, _, _ = jax.jit(ol.ops.lamb_update)(w, w, 0 * w, 0 * w, 1, 0.5)
    assert_close(after, w / 2, TOLERANCE)


def test_tree_norms(arrangement):
    shapes = {"scalar": (), "empty": (0, 64), "vector": (128,), "odd": (301, 33), "a": (130, 128)}
    tree = random_tree(0, F16, shapes, scale=300) | {"huge": jnp.full((130, 128), 1e30)}
    norms = jax.jit(ol.tree_norms)(tree | {"count": jnp.arange(3)})
    assert norms.pop("count") is None
    assert_close(norms.pop("huge"), norm(tree.pop("huge")), TOLERANCE)
    assert_close(norms, jax.tree.map(norm, tree))


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_finite_gradients_never_overflow_the_clipping_norm(dtype, arrangement):
    @jax.jit
    def clip(grads, max_norm):
        return ol.rescale_and_clip(max_norm=max_norm).update(grads, ())[0]

    for size, max_norm in [(1e18, 1), (3e38, 1), (3e38, 1e-3), (1e25, 1e22), (1e-15, 1e-16)]:
        grads = [jnp.full(1024, size, dtype), jnp.full((128, 120), -size, dtype)]
        wanted = [np.sign(f64(g)) * max_norm / 128 for g in grads]
        assert_close(clip(grads, float(max_norm)), wanted, TOLERANCE)
    within_the_limit = [jnp.full(1024, 1e25, dtype), jnp.ones((128, 120), dtype)]
    assert_close(clip(within_the_limit, 1e30), within_the_limit, 0)


def test_float64_gradients_do_not_overflow_it_either(x64):
    grads = [jnp.full(4, 1e300), jnp.full(4, 1e30, F32)]
    clipped, _ = jax.jit(ol.rescale_and_clip(max_norm=1.0).update)(grads, ())
    assert_close(clipped, [np.full(4, 0.5), np.zeros(4)])
