"""What an H100 does with layers in the host's memory."""

import functools

import jax
import pytest

from benchmarks.counts import compiled, transfers
from benchmarks.decoder import LLAMA_8B, LLAMA_70B, Decoder, Run
from support import fitting

IS_REFUSED = jax.__version_info__ < (0, 11, 1)
needs_a_sound_jax = pytest.mark.skipif(IS_REFUSED, reason="This jax is refused on a GPU.")
pytestmark = pytest.mark.usefixtures("h100")

LARGEST = Run(LLAMA_70B, sequences=8, max_norm=1.0, offload="all")
STEPS = {  # The run, and the most GB on the device and on the host.
    "8B, state": (Run(LLAMA_8B, offload="state"), 23, 23),
    "8B, all": (Run(LLAMA_8B, offload="all"), 12, 37),
    "70B, all": (LARGEST, 40, 395),
}
each_step = pytest.mark.parametrize("name", STEPS)


@functools.cache
def step(name):
    return compiled.compile_with_host_memory(STEPS[name][0].trace())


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


def wanted_layers(run):
    """Weights and inputs are fetched a turn ahead. Weights and state go back a turn late."""
    top = run.model.depth - 1
    forward = {(1, 1)} if run.offload == "all" else set(), {(0, 1)}
    measuring = {(top - 1, -1)}, set()
    stepping = {(top - 1, -1), (top, -1)}, {(top + 1, -1)}
    return [forward, measuring, stepping] if run.max_norm else [forward, stepping]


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
    _, device, host = STEPS[name]
    assert fitting.peak_of(step(name)) < device * 1e9
    assert 0.9 * host * 1e9 < fitting.pinned_by(step(name)) < host * 1e9


@needs_a_sound_jax
@each_step
def test_every_host_slice_has_the_right_offset_and_stride(name):
    assert layers_by_loop(step(name)) == wanted_layers(STEPS[name][0])


@pytest.mark.skipif(not IS_REFUSED, reason="This jax is not refused.")
def test_a_refused_jax_does_get_them_wrong():
    run = Run(Decoder(1024, 2048, 8192, 4), offload="all", length=16)
    *_, (read, written) = layers_by_loop(compiled.compile_with_host_memory(run.trace()))
    assert read == written == {(0, 1)}  # The backward pass would go forward.


@needs_a_sound_jax
@each_step
def test_the_host_computes_and_copies_nothing(name):
    assert_host_only_stores(step(name))


@needs_a_sound_jax
@each_step
def test_it_moves_within_5_percent_of_the_least(name):
    events = list(transfers.Program(step(name).as_text()).events())
    run = STEPS[name][0]
    params, state, _ = run.arguments()
    weights = fitting.size_of(params["layers"]) if run.offload == "all" else 0
    inputs = 2 * run.sequences * run.length * run.model.width * run.model.depth
    sizes = weights, fitting.size_of(state.layers_state), inputs
    for to_host, least in enumerate(transfers.least_bytes(*sizes, bool(run.max_norm))):
        assert least <= transfers.bytes_moved(events, bool(to_host)) < 1.05 * least


@needs_a_sound_jax
def test_matrix_products_run_during_every_transfer_but_those_of_the_ends():
    flops, at_start, hidden, total = 0, {}, 0, 0
    for event in transfers.Program(step("70B, all").as_text()).events():
        flops += event.flops
        if event.started:
            at_start[event.name] = flops, event.started.size
        elif event.is_wait and event.name in at_start:
            before, size = at_start[event.name]
            # A layer's products for one sequence are more than this.
            is_hidden = flops - before > 2 * 4096 * LLAMA_70B.width * LLAMA_70B.wide
            hidden, total = hidden + size * is_hidden, total + size
    assert hidden > (1 - 1.5 / LLAMA_70B.depth) * total


@needs_a_sound_jax
def test_init_never_holds_the_layers_state_on_the_device():
    params, _, tokens = LARGEST.arguments()
    program = compiled.compile_with_host_memory(
        jax.jit(LARGEST.trainer().init).trace(params, tokens)
    )
    one_layer = 5 * fitting.size_of(params["layers"]) // 2 // LLAMA_70B.depth
    assert program.memory_analysis().temp_size_in_bytes < 2 * one_layer
    assert program.memory_analysis().host_temp_size_in_bytes == 0
    assert fitting.peak_of(program) < 20e9 < 200e9 < fitting.pinned_by(program)
    assert layers_by_loop(program) == [({(1, 1)}, {(0, 1)})]
    assert_host_only_stores(program)
