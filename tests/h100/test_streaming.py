"""What an H100 does with layers in the host's memory."""

import functools

import jax
import pytest

import optax_lamb
from benchmarks.counts import compiled, transfers
from benchmarks.decoder import LLAMA_8B, LLAMA_70B, MANY_TRANSFERS, TX, Decoder, Run
from support import fitting

IS_REFUSED = jax.__version_info__ < (0, 11, 1)
needs_a_sound_jax = pytest.mark.skipif(IS_REFUSED, reason="This jax is refused on a GPU.")
pytestmark = pytest.mark.usefixtures("h100")

LARGEST = Run(LLAMA_70B, sequences=8, max_norm=1.0, offload="all")
SCANS = {  # The run, and the most GB on the device and on the host.
    "8B, state": (Run(LLAMA_8B, offload="state"), 22, 26),
    "8B, all": (Run(LLAMA_8B, offload="all"), 10, 42),
    "70B, all": (LARGEST, 24, 400),
}
# The peak on the device does not depend on the depth, but the time to compile a list does.
LIST = Run(LLAMA_8B._replace(stacking="list", depth=3), sequences=8, offload="all")
STEPS = SCANS | {
    "list": (LIST, 10, 10),
    "axis 1": (Run(LLAMA_8B._replace(stacking="axis-1"), sequences=8, offload="all"), 10, 50),
}
each_step = pytest.mark.parametrize("name", STEPS)


@functools.cache
def step(name):
    return compiled.compile_with_host_memory(STEPS[name][0].trace())


def pinned_by(program):
    """The bytes in host memory during a step: its arguments, its new results and its scratch."""
    sizes = program.memory_analysis()
    results = sizes.host_output_size_in_bytes - sizes.host_alias_size_in_bytes
    return sizes.host_argument_size_in_bytes + results + sizes.host_temp_size_in_bytes


def transfers_of(program):
    return [x.started for x in transfers.Program(program.as_text()).events() if x.started]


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
    parsed = transfers.Program(text)
    operations = [x for y in parsed.computations.values() for x in y.values()]
    on_host = {x.opcode for x in operations if transfers.HOST in x.type}
    moving = {"dynamic-update-slice", "fusion-start", "fusion-done", "copy-start", "copy-done"}
    assert on_host - {"parameter", "tuple", "get-tuple-element", "while", "custom-call"} <= moving
    copies = (x for x in operations if x.opcode == "copy-start")
    assert all(x.type.count(transfers.HOST) < 2 for x in copies)  # From the host to the host.
    for start in (x for x in operations if x.opcode == "fusion-start" and transfers.HOST in x.type):
        inner = parsed.computations[start.attribute(r"calls=([^\s,]+)")].values()
        assert {x.opcode for x in inner} <= {"parameter", "dynamic-slice", "dynamic-update-slice"}
    calls = [x for x in operations if transfers.HOST in x.type and x.opcode == "custom-call"]
    assert all("AllocateBuffer" in x.attributes for x in calls)


@needs_a_sound_jax
@each_step
def test_the_peaks(name):
    _, device, host = STEPS[name]
    assert fitting.peak_of(step(name)) < device * 1e9
    assert 0.9 * host * 1e9 < pinned_by(step(name)) < host * 1e9


@needs_a_sound_jax
@pytest.mark.parametrize("name", SCANS)
def test_every_host_slice_has_the_right_offset_and_stride(name):
    assert layers_by_loop(step(name)) == wanted_layers(STEPS[name][0])


@needs_a_sound_jax
def test_a_layer_on_axis_1_is_never_copied_as_one_run_of_bytes():
    """A kernel slices it, and clamps each index. Only the saved inputs are stacked on axis 0."""
    run, started = STEPS["axis 1"][0], transfers_of(step("axis 1"))
    saved_input = 2 * run.sequences * run.length * run.model.width
    assert {x.size for x in started if x.stride} == {saved_input}
    by_kernel = sum(x.size for x in started if x.offset is None and x.to_host)
    assert by_kernel >= 5 * fitting.size_of(run.model.shapes()["layers"]) // 2


@needs_a_sound_jax
def test_the_arrays_of_a_list_cross_whole_and_each_comes_back_to_its_own_buffer():
    program, (params, state, _) = step("list"), LIST.arguments()
    sizes = [fitting.size_of(x) for x in jax.tree.leaves((params, state)) if x.ndim]
    saved_inputs = [2 * LIST.sequences * LIST.length * LIST.model.width] * LIST.model.depth
    started = transfers_of(program)
    assert {(x.offset, x.stride) for x in started} == {(0, 0)}
    assert sorted(x.size for x in started if x.to_host) == sorted(sizes + saved_inputs)
    assert program.memory_analysis().host_alias_size_in_bytes == sum(sizes)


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
    head = params["head"], params["norm"]
    weights = [fitting.size_of(x) * (run.offload == "all") for x in (params, head)]
    inputs = 2 * run.sequences * run.length * run.model.width * run.model.depth
    sizes = *weights, fitting.size_of([x for x in jax.tree.leaves(state) if x.ndim]), inputs
    for to_host, least in enumerate(transfers.least_bytes(*sizes, bool(run.max_norm))):
        assert least <= transfers.bytes_moved(events, bool(to_host)) < 1.05 * least


def hidden_and_all(program, model):
    """The bytes that cross during a layer's products for one sequence, or more, and all bytes."""
    flops, at_start, hidden, total = 0, {}, 0, 0
    for event in transfers.Program(program.as_text()).events():
        flops += event.flops
        if event.started:
            at_start[event.name] = flops, event.started.size
        elif event.is_wait and event.name in at_start:
            before, size = at_start[event.name]
            is_hidden = flops - before > 2 * 4096 * model.width * model.wide
            hidden, total = hidden + size * is_hidden, total + size
    return hidden, total


@needs_a_sound_jax
@pytest.mark.parametrize("name", ["70B, all", "list", "axis 1"])
def test_matrix_products_run_during_every_transfer_but_those_of_the_ends(name):
    model = STEPS[name][0].model
    hidden, total = hidden_and_all(step(name), model)
    shapes = model.shapes()
    # A pass cannot hide its first and last transfers. With its state, a weight has 5 bytes.
    layer, table = fitting.size_of(shapes["layers"]) / model.depth, fitting.size_of(shapes["head"])
    assert total - hidden < 10 * (table + layer) and hidden > total / 2


@needs_a_sound_jax
@pytest.mark.parametrize("name", ["70B, all", "list", "axis 1"])
def test_init_never_holds_the_state_on_the_device(name):
    run = STEPS[name][0]
    run = run._replace(model=run.model._replace(depth=max(run.model.depth, 16)))
    params, state, tokens = run.arguments()
    program = compiled.compile_with_host_memory(jax.jit(run.trainer().init).trace(params, tokens))
    assert fitting.peak_of(program) < min(fitting.peak_of(step(name)), fitting.size_of(state) / 2)
    assert program.memory_analysis().host_temp_size_in_bytes == 0
    assert program.memory_analysis().host_output_size_in_bytes > 0.99 * fitting.size_of(state)
    assert_host_only_stores(program)
    if name in SCANS:
        assert layers_by_loop(program) == [({(1, 1)}, {(0, 1)})]


@needs_a_sound_jax
@pytest.mark.parametrize("stacking", ["scan", "list"])
def test_streamed_holds_two_stages_in_a_loop_over_sequences(stacking):
    model = LLAMA_8B._replace(stacking=stacking, depth=8 if stacking == "list" else 32, words=2**14)

    def losses(params, tokens):
        return jax.lax.map(lambda row: model.loss(params, row[None]), tokens)

    params, _, tokens = Run(model, sequences=2, offload="all").arguments()
    evaluate = jax.jit(optax_lamb.streamed(losses), compiler_options=MANY_TRANSFERS)
    program = compiled.compile_with_host_memory(evaluate.trace(params, tokens))
    assert fitting.peak_of(program) < 2e9 < 0.6 * fitting.size_of(params)
    hidden, total = hidden_and_all(program, model)
    assert 0.8 * total < hidden and 1 <= total / (2 * fitting.size_of(params)) < 1.05
    assert_host_only_stores(program)


@needs_a_sound_jax
def test_a_frozen_model_among_the_arguments_is_only_read_a_layer_at_a_time():
    model = LLAMA_8B._replace(words=2**14)
    base, _, tokens = Run(model, offload="all").arguments()

    def loss(norms, tokens, base):
        return model.loss(base | {"layers": base["layers"] | norms}, tokens)

    norms = {"mlp_norm": model.shapes()["layers"]["mlp_norm"]}
    trainer = optax_lamb.layerwise(TX, loss)
    state = jax.eval_shape(trainer.init, norms, tokens, base)
    program = compiled.compile_with_host_memory(
        jax.jit(trainer.step).trace(norms, state, tokens, base)
    )
    assert fitting.peak_of(program) < fitting.size_of(base) / 3
    assert not any(x.to_host for x in transfers_of(program))
    assert_host_only_stores(program)
