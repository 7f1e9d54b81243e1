"""`layerwise` with arrays in the host's memory. `tests/h100` checks what a GPU does with them."""

import functools
import subprocess
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from jax.sharding import AxisType

import effort
import kept_programs
import optax_lamb as ol
from codec_table import MASTERS, MOMENTS
from helpers import BF16, F16, arranged_for, assert_close, assert_same_bits, masters
from layered_model import (
    DEPTH,
    as_data,
    as_list,
    batches,
    first,
    is_key,
    last,
    layer,
    loss_fn,
    model,
    through,
    train,
    train_as_usual,
    trainer,
)
from manual import ROOT

(BATCH,) = batches(1)
THREE_BYTES = {"master_weights": "split8", "moment_dtype": "packed2"}


def moved(tree, kind="pinned_host"):
    return jax.tree.map(lambda x: jax.device_put(x, x.sharding.with_memory_kind(kind)), tree)


def with_layers_on_host(params):
    return params[0], moved(params[1])


def memories(tree):
    return [x.sharding.memory_kind for x in jax.tree.leaves(tree)]


def assert_on_host(state):
    assert set(memories([x for x in jax.tree.leaves(state) if x.ndim])) <= {"pinned_host"}


def assert_streams(make, start, steps, place=moved, args=()):
    """`make(offload=...)` is a trainer. Each array must keep its memory and get the same bits."""
    wanted, streaming = train(make(offload=False), start, steps, args=args), make(offload=True)
    params, args = place(jax.tree.map(jnp.copy, start)), moved(args)
    assert_on_host(state := streaming.init(params, steps[0], *args))
    before, step = memories((params, state)), jax.jit(streaming.step, donate_argnums=(0, 1))
    for batch in steps:
        params, state, report = step(params, state, batch, *args)
    assert memories((params, state)) == before
    assert_same_bits(as_data((params, state, report)), as_data(wanted))
    return params, state, report


def makes(tx, **options):
    return lambda offload: trainer(tx, offload=offload, **options)


OPTIMIZERS = {
    f"lamb-{storage}": ol.lamb(0.01, master_weights=storage, moment_dtype=moments)
    for storage, moments in zip(filter(None, MASTERS), [*MOMENTS, *MOMENTS], strict=False)
} | {
    "sgd": ol.momentum_sgd(0.01, momentum_dtype=F16),
    "adafactor": ol.with_master_weights(
        optax.adafactor(0.01, min_dim_size_to_factor=2), storage="stochastic"
    ),
    "noisy": ol.with_master_weights(optax.noisy_sgd(0.01, key=jax.random.key(0))),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_storage_gives_the_same_bits(name):
    assert_streams(makes(OPTIMIZERS[name]), model(BF16), batches(3))


@pytest.mark.parametrize(
    ("options", "schedule"),
    [
        ({"micro_batches": 2}, "native"),
        ({"micro_batches": 3, "max_norm": 0.1}, "native"),
        ({"micro_batches": 6}, "gpu"),
        ({"max_norm": 0.1}, "gpu"),
    ],
)
def test_micro_batches_clipping_and_a_skipped_step_give_the_same_bits(options, schedule):
    good, bad, after = batches(3, rows=6)
    bad["weight"][0] = np.nan
    with arranged_for(schedule):
        make = makes(ol.adamw(0.01, **THREE_BYTES), **options)
        _, state, _ = assert_streams(make, model(BF16), [good, bad, after])
    assert optax.tree.get(state.layers_state, "count") == 2


@pytest.mark.parametrize("depth", [1, 2])
def test_the_ends_of_a_short_stack_are_right(depth):
    shared, layers = model(BF16)
    start = shared, jax.tree.map(lambda x: x[:depth], layers)
    assert_streams(makes(ol.adamw(0.01)), start, batches(2))


@pytest.mark.parametrize("place", [lambda x: x, with_layers_on_host], ids=["none", "only layers"])
def test_the_weights_may_be_anywhere(place):
    assert_streams(makes(ol.adamw(0.01)), model(BF16), batches(2), place)


def on_axis_1(params):
    return params[0], jax.tree.map(lambda x: x.swapaxes(0, 1), params[1])


LAYOUTS = {  # What becomes of the parameters, and their loss.
    "list": (as_list, loss_fn),
    "axis 1": (on_axis_1, lambda params, batch: loss_fn(on_axis_1(params), batch)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("name", "options", "is_tied"),
    [("lamb-split8", {}, True), ("adafactor", {"micro_batches": 2, "max_norm": 0.1}, False)],
)
def test_other_layouts_give_the_same_bits(layout, name, options, is_tied):
    (arranged, loss), (good, bad, after) = LAYOUTS[layout], batches(3)
    bad["weight"][0] = np.nan

    def make(offload):
        return ol.layerwise(OPTIMIZERS[name], loss, offload=offload, **options)

    assert_streams(make, arranged(model(BF16, is_tied)), [good, bad, after])


@pytest.mark.parametrize("arranged", [lambda x: x, as_list], ids=["scan", "list"])
def test_a_frozen_model_among_the_further_arguments(arranged):
    def loss(adapters, batch, base):
        is_list = isinstance(adapters, list)
        pairs = list(zip(base[1], adapters, strict=True)) if is_list else (base[1], adapters)
        x = through(lambda x, y: layer(x[0], y) + x[1]["bias"], pairs, first(base[0], batch))
        return last(base[0], through(layer, base[1], x), batch)  # No leaf of this is trained.

    def make(offload):
        return ol.layerwise(ol.adamw(0.01), loss, micro_batches=2, offload=offload)

    _, adapters = arranged(({}, {"bias": jnp.zeros((DEPTH, 8), BF16)}))
    trained, _, _ = assert_streams(make, adapters, batches(2), args=(arranged(model(BF16)),))
    assert all(np.any(np.asarray(x)) for x in jax.tree.leaves(trained))


def test_a_flax_list_with_dropout_padding_a_frozen_layer_and_a_bad_batch():
    rngs, dense = nnx.Rngs(0), functools.partial(nnx.Linear, param_dtype=BF16)
    blocks = (x for _ in range(2) for x in (dense(8, 8, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)))
    graph, start = nnx.split(nnx.Sequential(nnx.Embed(16, 8, rngs=rngs), *blocks))
    good, bad, after = batches(3)
    bad["weight"][0] = np.nan

    def loss(params, batch):
        x = nnx.merge(graph, params, copy=True)(batch["tokens"])
        return (x.var(-1) * batch["weight"][:, None]).mean(where=batch["tokens"] > 3)

    def make(offload):
        groups = {True: ol.adamw(0.01, **THREE_BYTES), False: optax.set_to_zero()}
        tx = optax.partition(groups, ol.exclude_by_name("layers/1/"))
        return ol.layerwise(tx, loss, micro_batches=2, offload=offload)

    def place(params):
        return jax.tree.map(lambda x: x if is_key(x) else moved(x), params)

    trained, _, _ = assert_streams(make, start, [good, bad, after], place)
    before, now = ([x["layers"][i]["kernel"].get_value() for i in (1, 3)] for x in (start, trained))
    assert_same_bits(now[0], before[0])
    assert np.any(np.asarray(now[1]) != np.asarray(before[1]))


def test_a_state_that_the_user_has_moved_whole_stays_there_without_the_option():
    stepped, start = trainer(ol.lamb(0.01), max_norm=0.1), model(BF16)
    found = train(stepped, start, batches(2), moved(stepped.init(start, BATCH)))
    assert set(memories(found[1])) == {"pinned_host"}
    assert_same_bits(found, train(stepped, start, batches(2)))


def test_with_dropout_padding_frozen_leaves_and_aux():
    def dropping(x, weights):
        is_kept = jax.random.bernoulli(weights["key"], 0.8, x.shape)
        x = layer(weights, x) * is_kept * weights["scale"].astype(x.dtype)
        return x, x.std()

    def loss(params, batch):
        x, deviations = jax.lax.scan(dropping, first(params[0], batch), params[1])
        return last(params[0], x, batch), deviations

    groups = {True: ol.adamw(0.01, **THREE_BYTES), False: optax.set_to_zero()}
    tx = optax.partition(groups, ol.exclude_by_name("bias$", "1/scale$"))
    shared, layers = model(BF16)
    keys = jax.random.split(jax.random.key(0), DEPTH)
    start = shared, layers | {"key": keys, "scale": jnp.ones((DEPTH, 8), jnp.int8)}

    def make(offload):
        options = {"micro_batches": 2, "has_aux": True, "offload": offload}
        return ol.layerwise(tx, loss, weight_fn=lambda x: (x["tokens"] > 3).sum(), **options)

    def place(params):
        return params[0], moved(params[1]) | {"key": params[1]["key"]}

    with pytest.raises(ValueError, match="'1/key' is a PRNG key in host memory"):
        make(True).init(with_layers_on_host(start), BATCH)
    with pytest.raises(ValueError, match="'1/key' is a PRNG key in host memory"):
        make(True).restore_target(with_layers_on_host(start), BATCH)
    with pytest.raises(ValueError, match="'1/key' is a PRNG key in host memory"):
        make(True).step(with_layers_on_host(start), None, BATCH)
    (_, trained), _, report = assert_streams(make, start, batches(2), place)
    assert_same_bits(trained["bias"], layers["bias"])
    assert np.any(np.asarray(trained["kernel"]) != np.asarray(layers["kernel"]))
    assert report.aux.shape == (2, DEPTH)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("size", [1, 4])
def test_on_a_mesh(axis_type, size):
    mesh = jax.make_mesh((size,), ("x",), (axis_type,), devices=jax.devices("cpu")[:size])

    def loss(params, batch):
        x = through(lambda weights, x: jnp.tanh(x * weights.sum(0)), params[1], batch * params[0])
        return jnp.square(x).mean()

    def make(offload):
        tx = ol.lamb(0.01, **THREE_BYTES)
        return ol.layerwise(tx, loss, micro_batches=2, max_norm=0.01, offload=offload)

    def split(x):
        return jax.device_put(x, jax.NamedSharding(mesh, jax.P(*[None] * (x.ndim - 1), "x")))

    shared, layers = model(BF16)
    start = split(shared["scale"]), split(layers["kernel"])
    with jax.set_mesh(mesh):
        params, state, _ = assert_streams(make, start, [split(jnp.ones((4, 8)))] * 2)
        target = make(True).restore_target(params, split(jnp.ones((4, 8))))
    for wanted, x in zip(*map(jax.tree.leaves, (target, (params, state))), strict=True):
        assert wanted.sharding.is_equivalent_to(x.sharding, x.ndim)
    for array in params[1], optax.tree.get(state.layers_state, "residual")[1]:
        assert array.sharding.shard_shape(array.shape) == (DEPTH, 8, 8 // size)


def test_replicas_under_shard_map():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "x")

    def make(offload):
        stepped = trainer(ol.adamw(0.01), axis_name="x", micro_batches=2, offload=offload)
        specs = {"in_specs": (jax.P(), jax.P(), jax.P("x")), "out_specs": jax.P()}
        step = jax.shard_map(stepped.step, mesh=mesh, **specs)
        return types.SimpleNamespace(init=stepped.init, step=step)

    assert_streams(make, jax.device_put(model(BF16), jax.NamedSharding(mesh, jax.P())), batches(2))


@pytest.fixture(scope="module")
def runs():
    """The same run on the device and on the host, each as `(params, state)`."""
    tx = ol.lamb(0.01, **THREE_BYTES)
    starts = {False: model(BF16), True: with_layers_on_host(model(BF16))}
    return [train(trainer(tx, offload=k), start, batches(2))[:2] for k, start in starts.items()]


HELPERS = {
    "master_params": lambda params, state: ol.master_params(state, params),
    "trust_ratios": lambda params, state: ol.trust_ratios(state, params),
    "set_master_params": lambda params, state: ol.set_master_params(state, params, model()),
    "set 16-bit weights": lambda params, state: ol.set_master_params(state, params, model(BF16)),
    "convert to itself": lambda params, state: ol.convert_state(
        state, params, trainer(ol.lamb(0.01, **THREE_BYTES), offload=True), BATCH
    ),
    "convert to float16": lambda params, state: ol.convert_state(
        state, params, trainer(ol.lamb(0.01), offload=True), BATCH, param_dtype=F16
    ),
    "convert to the standard step": lambda params, state: ol.convert_state(
        state, params, ol.lamb(0.01, master_weights="split")
    ),
}


@pytest.mark.parametrize("name", HELPERS)
def test_the_helpers_give_the_same_bits_and_leave_the_stacked_matrices_on_the_host(name, runs):
    wanted, found = (HELPERS[name](*run) for run in runs)
    assert_same_bits(found, wanted)
    matrices = [x for x in jax.tree.leaves(found) if x.shape == (DEPTH, 8, 8)]
    assert set(memories(matrices)) == (set() if name == "trust_ratios" else {"pinned_host"})


def test_the_helpers_work_under_jit(runs):
    def round_trip(params, state):
        return ol.set_master_params(state, params, ol.master_params(state, params))

    found = jax.jit(round_trip)(*runs[1])
    assert memories(found) == memories(runs[1])
    assert_same_bits(masters(found), masters(runs[0]))


@pytest.mark.parametrize("saved", [0, 1], ids=["to the host", "from the host"])
def test_a_checkpoint_moves_between_runs_with_and_without_it(saved, runs, tmp_path):
    target = runs[1 - saved]
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", runs[saved])
        checkpointer.wait_until_finished()
        ol.check_saved_state(checkpointer.metadata(tmp_path / "run").item_metadata, target)
        restored = checkpointer.restore(tmp_path / "run", target)
    assert memories(restored) == memories(target)
    assert_same_bits(restored, target)


@pytest.mark.parametrize(
    ("version", "backend", "is_refused"),
    [
        ("0.9.2", "cpu", True),
        ("0.10.2", "gpu", True),
        ("0.11.0", "gpu", True),
        ("0.11.0", "tpu", False),
        ("0.11.1", "gpu", False),
    ],
)
def test_a_jax_that_would_stream_wrongly_is_refused(version, backend, is_refused, monkeypatch):
    start, plain = model(BF16), trainer(ol.adamw(0.01))
    state, on_host = plain.init(start, BATCH), with_layers_on_host(start)
    monkeypatch.setattr(jax, "__version__", version)
    monkeypatch.setattr(jax, "__version_info__", tuple(map(int, version.split("."))))
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    jax.eval_shape(plain.step, start, state, batches(1)[0])  # Nothing is on the host.
    attempts = [
        lambda: trainer(ol.adamw(0.01), offload=True),
        lambda: jax.eval_shape(plain.step, on_host, state, batches(1)[0]),
    ]
    for attempt in attempts:
        if is_refused:
            with pytest.raises(RuntimeError, match=f"jax {version} .* Install jax 0.11.1"):
                attempt()
        else:
            attempt()


def test_more_layers_than_an_int16_counts():
    def make(offload):
        def loss(layers, batch):
            return through(jnp.add, layers, batch) ** 2

        return ol.layerwise(optax.sgd(1e-6, 0.5), loss, offload=offload)

    assert_streams(make, jnp.arange(2**15 + 2) % 3 / 2**14, [jnp.ones(())], moved)


GOING_ON = """
import sys
sys.path.append(sys.argv[1])
import jax, numpy as np, optax_lamb as ol, orbax.checkpoint as ocp
from layered_model import batches, model, trainer

stepped, shapes = trainer(ol.adamw(0.01), offload=True), jax.eval_shape(lambda: model("bfloat16"))
host = jax.device_put(0, jax.memory.Space.Host).sharding
shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=host), shapes)
target = stepped.restore_target(shapes, batches(1)[0])
assert not [x for x in jax.live_arrays() if x.ndim > 1]
run = ocp.StandardCheckpointer().restore(sys.argv[2], target)
matrices = [x for x in jax.live_arrays() if x.ndim > 1]
assert {x.sharding.memory_kind for x in matrices} == {"pinned_host"}
buffers = {x.unsafe_buffer_pointer() for x in matrices}
assert len(buffers) == sum(x.ndim > 1 for x in jax.tree.leaves(target))  # There is no second copy.
for batch in batches(3)[1:]:
    *run, _ = jax.jit(stepped.step, donate_argnums=(0, 1))(*run, batch)
assert {x.sharding.memory_kind for x in jax.tree.leaves(run) if x.ndim} == {"pinned_host"}
np.save(sys.argv[3], ol.master_params(run[1], run[0])[1]["kernel"])
"""


def test_a_saved_run_goes_on_in_a_new_process_from_shapes_alone(tmp_path):
    stepped, start = trainer(ol.adamw(0.01), offload=True), moved(model(BF16))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", train(stepped, start, batches(1))[:2])
    (script := tmp_path / "script.py").write_text(GOING_ON)
    places = ROOT / "tests/support", tmp_path / "run", tmp_path / "end.npy"
    subprocess.run(
        kept_programs.python(script, *places), check=True, env=effort.low_in_a_new_process()
    )
    wanted = masters(train(stepped, start, batches(3))[:2])[1]["kernel"]
    assert_close(np.load(tmp_path / "end.npy"), wanted, 1e-5)


def through_orbax(run, target, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "run", run)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "run", target)


def from_eval_shape(stepped, run, folder):
    here = jnp.zeros(()).sharding
    target = run[0], jax.eval_shape(stepped.init, run[0], BATCH)
    return through_orbax(run, jax.tree.map(lambda x: shape_of(x, here), target), folder)


def shape_of(x, sharding):
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)


WRONG_WAYS = {
    "into arrays": lambda stepped, run, folder: through_orbax(run, run, folder),
    "into eval_shape": from_eval_shape,
    "from_bytes": lambda _, run, folder: serialization.from_bytes(run, serialization.to_bytes(run)),
    "only the layers": lambda _, run, folder: (
        run[0],
        run[1]._replace(shared_state=moved(run[1].shared_state, "device")),
    ),
}


@pytest.mark.parametrize("name", WRONG_WAYS)
def test_a_state_in_the_wrong_memory_is_refused_and_the_remedy_works(name, runs, tmp_path):
    stepped = trainer(ol.lamb(0.01, **THREE_BYTES), offload=True)
    run, step = WRONG_WAYS[name](stepped, runs[1], tmp_path), jax.jit(stepped.step)
    with pytest.raises(ValueError, match=r"belongs in host memory.*restore_target"):
        step(*run, BATCH)
    target = stepped.restore_target(runs[1][0], BATCH)
    found = step(*jax.device_put(run, jax.tree.map(lambda x: x.sharding, target)), BATCH)
    assert memories(found[:2]) == memories(runs[1])
    assert_same_bits(found, step(*runs[1], BATCH))


def test_weights_that_only_their_sharding_shows_to_be_on_the_host_are_refused(tmp_path):
    params = through_orbax(moved(model()), moved(model()), tmp_path)
    for function in trainer(ol.adamw(0.01), offload=True).init, ol.streamed(loss_fn):
        with pytest.raises(ValueError, match=r"'0/embed' is in host memory, but.*Space\.Host"):
            function(params, BATCH)


def test_a_standard_run_is_converted_into_host_memory():
    tx = ol.adamw(0.01, **THREE_BYTES)
    params, state, _ = train_as_usual(tx, model(BF16), batches(1))
    wanted, found = (
        train(stepped, run[0], [BATCH], run[1])
        for stepped in (trainer(tx), trainer(tx, offload=True))
        for run in [ol.convert_state(state, params, stepped, BATCH)]
    )
    assert_on_host(found[1])
    assert_same_bits(found, wanted)
