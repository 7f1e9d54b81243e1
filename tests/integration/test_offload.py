"""`layerwise` with arrays in the host's memory. `tests/h100` checks what a GPU does with them."""

import subprocess
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.sharding import AxisType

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
    last,
    layer,
    loss_fn,
    model,
    through,
    train,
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


def assert_streams(make, start, steps, place=with_layers_on_host):
    """`make(offload=...)` is a trainer. Each array must keep its memory and get the same bits."""
    wanted, streaming = train(make(offload=False), start, steps), make(offload=True)
    params = place(jax.tree.map(jnp.copy, start))
    state = streaming.init(params, steps[0])
    stacked = [x for x in jax.tree.leaves(state.layers_state) if x.ndim]
    assert set(memories(stacked)) <= {"pinned_host"}
    assert set(memories(state.shared_state)) <= {"device"}
    before, step = memories((params, state)), jax.jit(streaming.step, donate_argnums=(0, 1))
    for batch in steps:
        params, state, report = step(params, state, batch)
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


@pytest.mark.parametrize("place", [lambda params: params, moved], ids=["none", "shared too"])
def test_the_weights_may_be_anywhere(place):
    assert_streams(makes(ol.adamw(0.01)), model(BF16), batches(2), place)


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


def test_a_stack_on_another_axis_is_refused():
    def loss(params, batch):
        return loss_fn((params[0], jax.tree.map(lambda x: x.swapaxes(0, 1), params[1])), batch)

    shared, layers = model()
    start = shared, jax.tree.map(lambda x: x.swapaxes(0, 1), layers)
    with pytest.raises(ValueError, match=r"'1/bias' is stacked on axis 1.*Stack it on axis 0"):
        ol.layerwise(ol.adamw(0.01), loss, offload=True).init(start, BATCH)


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
from manual import ROOT, code_of

stepped, (shared, layers) = trainer(ol.adamw(0.01), offload=True), model("bfloat16")
params = shared, jax.device_put(layers, jax.memory.Space.Host)
run = ocp.StandardCheckpointer().restore(sys.argv[2], (params, stepped.init(params, batches(1)[0])))
(block,) = (x for x in code_of(ROOT / "docs/layerwise.md") if "def to_host" in x)
exec(block.split("\\n\\n\\n")[0])
(shared, layers), state = run
run = (shared, to_host(layers)), state._replace(layers_state=to_host(state.layers_state))
for batch in batches(3)[1:]:
    *run, _ = jax.jit(stepped.step, donate_argnums=(0, 1))(*run, batch)
assert run[0][1]["kernel"].sharding.memory_kind == "pinned_host"
np.save(sys.argv[3], ol.master_params(run[1], run[0])[1]["kernel"])
"""


def test_a_saved_run_goes_on_in_a_new_process_as_the_guide_says(tmp_path):
    stepped, start = trainer(ol.adamw(0.01), offload=True), with_layers_on_host(model(BF16))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", train(stepped, start, batches(1))[:2])
    (script := tmp_path / "script.py").write_text(GOING_ON)
    places = ROOT / "tests/support", tmp_path / "run", tmp_path / "end.npy"
    subprocess.run(kept_programs.python(script, *places), check=True)
    wanted = masters(train(stepped, start, batches(3))[:2])[1]["kernel"]
    assert_close(np.load(tmp_path / "end.npy"), wanted, 1e-5)


def test_a_state_on_the_device_is_refused():
    state = trainer(ol.adamw(0.01)).init(model(), BATCH)
    with pytest.raises(ValueError, match=r"belongs in host memory.*jax.memory.Space.Host"):
        train(trainer(ol.adamw(0.01), offload=True), model(), [BATCH], state)


def test_a_model_with_nothing_to_offload_is_refused():
    with pytest.raises(ValueError, match="moves only the layers that the loss scans over"):
        trainer(ol.adamw(0.01), offload=True).init(as_list(model()), BATCH)
