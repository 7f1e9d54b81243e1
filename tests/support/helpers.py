"""Running optimizers and comparing trees."""

import contextlib
import functools
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import effort
import optax_lamb as ol
from codec_table import MASTERS

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
HOST_MEMORY_WORKS = jax.__version_info__ >= (0, 10)  # Under `jit` and on explicit axes too.
IS_OLDEST_OPTAX = optax.__version__ == "0.2.5"
needs_muon_axes = pytest.mark.skipif(IS_OLDEST_OPTAX, reason="Its Muon takes only plain matrices.")
STORAGES = tuple(MASTERS)
SHAPES = {"kernel": (5, 7), "twin": (5, 7), "bias": (7,), "scalar": ()}
_ORDER = jax.make_user_context()  # JAX keeps the traces for each of its values apart.


@contextlib.contextmanager
def arranged_for(order):
    """Compiles for this machine, in the schedule "native", "gpu", "tpu" or "plain".

    No user runs the CPU's machine code for another platform's schedule, so that takes low effort.
    """

    def choose(default, **branches):
        return branches.get("cuda" if order == "gpu" else order, default)()

    if order == "native":
        yield
        return
    with mock.patch.object(jax.lax, "platform_dependent", choose), _ORDER(order), effort.low():
        yield


def parts(learning_rate, weight_decay=0.0, **storage):
    return ol.with_master_weights(
        optax.chain(
            ol.scale_by_adam(eps=1e-6),
            optax.add_decayed_weights(weight_decay),
            ol.scale_by_trust_ratio(),
            optax.scale_by_learning_rate(learning_rate),
        ),
        **storage,
    )


def _table():
    table = {}
    for storage in STORAGES:
        small = BF16 if storage == "stochastic" else None
        packed = "packed2" if storage == "split8" else None
        own = {"master_weights": storage, "weight_decay": 0.01}
        table[f"lamb-{storage}"] = functools.partial(ol.lamb, moment_dtype=packed or small, **own)
        table[f"sgd-{storage}"] = functools.partial(ol.momentum_sgd, momentum_dtype=small, **own)
        table[f"adamw-{storage}"] = lambda rate, storage=storage: ol.with_master_weights(
            optax.adamw(rate), storage=storage
        )
    table["own-adamw"] = ol.adamw
    table["own-adamw-packed2"] = functools.partial(
        ol.adamw, master_weights="stochastic", moment_dtype="packed2"
    )
    table["narrow-split8"] = lambda rate: ol.with_master_weights(
        optax.chain(optax.scale_by_rms(), optax.sgd(rate, 0.9)), storage="split8", moment_dtype=BF16
    )
    table["sgd-caffe2"] = functools.partial(ol.momentum_sgd, fp32_update=False, master_weights=None)
    table["parts"] = parts
    table["scaled"] = lambda rate: ol.with_loss_scaling(ol.lamb(rate), initial_scale=4.0)
    return table


# Every optimizer and wrapper in every storage mode, as a function of the learning rate.
OPTIMIZERS = _table()


def dtype_for(name):
    return F16 if name in ("sgd-caffe2", "scaled", "fp16-split8") else BF16


def random_tree(seed, dtype=F32, shapes=SHAPES, scale=1.0):
    rng = np.random.default_rng(seed)

    def leaf(shape):
        values = rng.standard_normal(shape)
        if jnp.issubdtype(dtype, jnp.complexfloating):
            values = values + 1j * rng.standard_normal(shape)
        return jnp.asarray(np.asarray(scale * values).astype(dtype))

    return {name: leaf(shape) for name, shape in shapes.items()}


def gradients(steps, dtype=F32, shapes=SHAPES):
    return [random_tree(100 + step, dtype, shapes) for step in range(steps)]


def stepper(tx):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def run(tx, params, grads, state=None, compiler=jax.jit):
    """One step per entry of `grads`. Returns the parameters and the state."""
    step, state = compiler(stepper(tx)), tx.init(params) if state is None else state
    for grad in grads:
        params, state = step(params, state, grad)
    return params, state


def repeat(tx, params, grads, steps):
    """That many steps with one gradient, in `lax.scan`, which needs types that never change."""
    step = stepper(tx)
    carry = params, tx.init(params)
    return jax.lax.scan(lambda c, _: (step(*c, grads), None), carry, length=steps)[0]


def masters(result):
    params, state = result
    return ol.master_params(state, params)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_close(actual, wanted, tolerance=2e-6):
    """Each leaf's largest error is within `tolerance` of its largest magnitude."""

    def check(path, a, b):
        a, b = np.asarray(a).astype(np.complex128), np.asarray(b).astype(np.complex128)
        assert a.shape == b.shape, path
        error, size = np.abs(a - b).max(initial=0), np.abs(b).max(initial=0)
        assert error <= tolerance * size, (path, error, size)

    jax.tree.map_with_path(check, actual, wanted)


def assert_same_bits(actual, wanted):
    def check(path, a, b):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape) == (b.dtype, b.shape), path
        assert a.tobytes() == b.tobytes(), (path, f"{np.sum(a != b)} of {a.size} differ")

    jax.tree.map_with_path(check, actual, wanted)


def relative_distance(actual, wanted, start):
    """How far `actual` is from `wanted`, as a share of that one's move from `start`."""
    a, b, origin = (
        np.concatenate([np.ravel(x).astype(float) for x in jax.tree.leaves(tree)])
        for tree in (actual, wanted, start)
    )
    return np.linalg.norm(a - b) / np.linalg.norm(b - origin)


def most_live_bytes(function):
    """The result of `function()`, and the most that it held on the first device meanwhile.

    The arrays are counted at each line of the examples, and of the code that sets masters.
    """
    device, most, latest_ids = jax.devices()[0], 0, None

    def buffers(arrays):
        on_device = (x for x in arrays if x.sharding.memory_kind == "device")
        shards = (x for array in on_device for x in array.addressable_shards if x.device == device)
        return {x.data.unsafe_buffer_pointer(): x.data.nbytes for x in shards}

    # Earlier tests leave thousands of arrays, which are looked at only once. They are kept alive,
    # so that no new array can take their place.
    old_buffers = buffers(jax.live_arrays())
    old = {id(x): x for x in jax.live_arrays()}

    def count(*_):
        nonlocal most, latest_ids
        arrays = jax.live_arrays()
        if (ids := list(map(id, arrays))) != latest_ids:
            new = buffers(x for x in arrays if id(x) not in old)
            live = sum(size for at, size in new.items() if at not in old_buffers)
            most, latest_ids = max(most, live), ids
        return count

    def on_call(frame, *_):
        watched = "finetune_lm", "support.", "optax_lamb._state.access"
        return count if frame.f_globals.get("__name__", "").startswith(watched) else None

    sys.settrace(on_call)
    try:
        return function(), most
    finally:
        sys.settrace(None)
