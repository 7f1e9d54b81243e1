"""What an H100 does with layers in the host's memory, from the language-model example's step."""

import dataclasses
import functools

import jax
import pytest
from jax.sharding import AbstractMesh, AxisType

from benchmarks.counts import compiled, lm_peak, transfers
from support import fitting

IS_REFUSED = jax.__version_info__ < (0, 11, 1)
needs_a_sound_jax = pytest.mark.skipif(IS_REFUSED, reason="This jax is refused on a GPU.")
pytestmark = pytest.mark.usefixtures("h100")

EIGHT = "--batch 8 --micro-batches 8"
STEPS = {  # The model, the example's flags, and the most GB on the device and on the host.
    "8B, state": ("Llama-3-8B", "--batch 1 --offload state", 23, 23),
    "8B, all": ("Llama-3-8B", "--batch 1 --offload all", 12, 37),
    "70B, all": ("Llama-3-70B", f"{EIGHT} --max-norm 1 --offload all", 40, 395),
}
each_step = pytest.mark.parametrize("name", STEPS)


def arguments(name):
    return lm_peak.MODELS[STEPS[name][0]], STEPS[name][1], 4096


@functools.cache
def step(name):
    return lm_peak.step_on_an_h100(*arguments(name))


def layers_by_loop(program):
    """For each loop that has transfers, in turn: the layers that it reads and that it writes.

    Each is a set of `(layer in the first turn, change from turn to turn)`.
    """
    parsed, found = transfers.Program(program.as_text()), []
    for loop in parsed.computations["ENTRY"].values():
        events = parsed.events(loop.attribute(r"body=([^\s,]+)")) if loop.opcode == "while" else ()
        if started := [x.started for x in events if x.started]:
            places = [(x.to_host, x.offset / x.size, x.stride / x.size) for x in started]
            found.append(tuple({x[1:] for x in places if x[0] == way} for way in (False, True)))
    return found


def wanted_layers(depth, flags):
    """Weights and inputs are fetched a turn ahead. Weights and state go back a turn late."""
    top = depth - 1
    forward = {(1, 1)} if "all" in flags else set(), {(0, 1)}
    measuring = {(top - 1, -1)}, set()
    stepping = {(top - 1, -1), (top, -1)}, {(top + 1, -1)}
    return [forward, measuring, stepping] if "--max-norm" in flags else [forward, stepping]


def assert_host_only_stores(program):
    text = program.as_text()
    assert "HostExecute" not in text and "_xla_compute_type" not in text
    operations = [x for y in transfers.Program(text).computations.values() for x in y.values()]
    on_host = {x.opcode for x in operations if transfers.HOST in x.type}
    moving = {"dynamic-update-slice", "fusion-start", "fusion-done"}
    assert on_host - {"parameter", "tuple", "get-tuple-element", "while", "custom-call"} == moving
    calls = [x for x in operations if transfers.HOST in x.type and x.opcode == "custom-call"]
    assert all("AllocateBuffer" in x.attributes for x in calls)


@needs_a_sound_jax
@each_step
def test_the_peaks(name):
    _, _, device, host = STEPS[name]
    assert fitting.peak_of(step(name)) < device * 1e9
    assert 0.9 * host * 1e9 < fitting.pinned_by(step(name)) < host * 1e9


@needs_a_sound_jax
@each_step
def test_every_host_slice_has_the_right_offset_and_stride(name):
    config, flags, _ = arguments(name)
    assert layers_by_loop(step(name)) == wanted_layers(config.num_hidden_layers, flags)


@pytest.mark.skipif(not IS_REFUSED, reason="This jax is not refused.")
def test_a_refused_jax_does_get_them_wrong():
    config = dataclasses.replace(lm_peak.MODELS["Llama-3.2-1B"], num_hidden_layers=4)
    *_, (read, written) = layers_by_loop(lm_peak.step_on_an_h100(config, "--offload all", 16))
    assert read == written == {(0, 1)}  # The backward pass would go forward.


@needs_a_sound_jax
@each_step
def test_the_host_computes_and_copies_nothing(name):
    assert_host_only_stores(step(name))


@needs_a_sound_jax
@each_step
def test_it_moves_within_5_percent_of_the_least(name):
    events = list(transfers.Program(step(name).as_text()).events())
    for to_host, least in enumerate(transfers.least_bytes(*arguments(name))):
        assert least <= transfers.bytes_moved(events, bool(to_host)) < 1.05 * least


@needs_a_sound_jax
def test_matrix_products_run_during_every_transfer_but_those_of_the_ends():
    config, _, _ = arguments("70B, all")
    flops, at_start, hidden, total = 0, {}, 0, 0
    for event in transfers.Program(step("70B, all").as_text()).events():
        flops += event.flops
        if event.started:
            at_start[event.name] = flops, event.started.size
        elif event.is_wait and event.name in at_start:
            before, size = at_start[event.name]
            # A layer's products for one sequence are more than this.
            is_hidden = flops - before > 2 * 4096 * config.hidden_size * config.intermediate_size
            hidden, total = hidden + size * is_hidden, total + size
    assert hidden > (1 - 1.5 / config.num_hidden_layers) * total


@needs_a_sound_jax
def test_init_never_holds_the_layers_state_on_the_device():
    stepper, _ = lm_peak.plan(*arguments("70B, all")[:2])
    mesh = AbstractMesh((1,), ("data",), (AxisType.Auto,))
    model = stepper.model(*stepper.placed_shapes(mesh))
    traced = jax.jit(lambda model: stepper.init(model)[0][1]).trace(model)
    program = compiled.compile_with_host_memory(traced)
    one_layer = 5 * fitting.size_of(model.layers) // 2 // model.config.num_hidden_layers
    assert program.memory_analysis().temp_size_in_bytes < 2 * one_layer
    assert program.memory_analysis().host_temp_size_in_bytes == 0
    assert fitting.peak_of(program) < 20e9 < 200e9 < fitting.pinned_by(program)
    assert layers_by_loop(program) == [({(1, 1)}, {(0, 1)})]
    assert_host_only_stores(program)
