"""The stages that `layerwise` finds in a loss. Nothing here is compiled or run."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_lamb as ol
from layered_model import through
from optax_lamb._base.trees import name_of
from optax_lamb._layerwise.batches import trace_shapes
from optax_lamb._layerwise.stages import make_plan


def leaf(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def layers(depth, width=8):
    return [{"up": leaf(width, 4 * width), "down": leaf(4 * width, width)} for _ in range(depth)]


def stack(depth, width=8):
    return jax.tree.map(lambda x: leaf(depth, *x.shape), layers(1, width)[0])


def layer(weights, x):
    return x + jnp.tanh(x @ weights["up"]) @ weights["down"]


def loss_fn(params, x, prepare=lambda layers: layers):
    x = through(layer, prepare(params["layers"]), x @ params["embed"])
    return (x @ params.get("head", params["embed"])).sum()


def model(layers, width=8):
    return {"embed": leaf(width, width), "head": leaf(width, width), "layers": layers}


BATCH = leaf(2, 8)


def plan_of(loss, params, frozen=()):
    program = trace_shapes(loss, False, (params, BATCH, ()), None, None)
    return make_plan(program, [x for x in program.params if program.paths[x][0] not in frozen])


def stepped(plan):
    """For each stage, the leaves that it steps. A star marks those that go a layer at a time."""

    def names(leaves, mark):
        return [name_of(plan.program.paths[x]) + mark for x in leaves]

    return [" ".join(names(x.streamed, "*") + names(x.finished, "")) for x in plan.stages]


def layer_names(prefix, depth):
    return [f"{prefix}{i}/down {prefix}{i}/up" for i in range(depth)]


AROUND = {
    "nothing": lambda loss: loss,
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "a cast of all weights": lambda loss: (
        lambda params, x: loss(*optax.tree.cast((params, x), jnp.float32))
    ),
}


@pytest.mark.parametrize("name", AROUND)
def test_a_list_and_a_scan(name):
    loss = AROUND[name](loss_fn)
    plan = plan_of(loss, model(layers(6)))
    assert stepped(plan) == ["embed", *layer_names("layers/", 6), "head"]
    # Each cut is where only the residual stream is alive.
    assert {plan.program.types[x].shape for y in plan.stages for x in y.backward.data} == {(2, 8)}
    assert stepped(plan_of(loss, model(stack(6)))) == ["embed", "layers/down* layers/up*", "head"]


def test_a_number_that_stands_for_most_of_the_model_is_passed_over():
    def loss(params, x):
        return through(layer, list(params["Encoder_0"].values()), x).sum()

    params = {"Encoder_0": {f"Block_{i}": x for i, x in enumerate(layers(6))}}
    assert stepped(plan_of(loss, params)) == layer_names("Encoder_0/Block_", 6)


def test_a_tied_head_has_a_stage_and_is_stepped_with_the_embedding():
    params = {"embed": leaf(8, 8), "layers": layers(2)}
    assert stepped(plan_of(loss_fn, params)) == ["embed", *layer_names("layers/", 2), ""]


def test_a_stack_in_the_aux_is_still_streamed_but_not_one_in_a_penalty():
    def loss(params, x, in_penalty):
        total = params["layers"]["up"].sum()
        return loss_fn(params, x) + (total if in_penalty else 0), total

    for in_penalty, wanted in [
        (False, "layers/down* layers/up*"),
        (True, "layers/down* layers/up"),
    ]:
        arguments = model(stack(6)), BATCH, (in_penalty,)
        program = trace_shapes(loss, True, arguments, None, None)
        assert wanted in stepped(make_plan(program, program.params))
        assert list(program.axes.values()) == [0, 0]


def test_frozen_lower_layers_have_no_backward_pass():
    plan = plan_of(loss_fn, model(layers(3)), frozen=("embed", "layers"))
    assert [bool(x.backward.operations) for x in plan.stages] == [False] * 4 + [True]


def test_an_encoders_output_is_saved_once():
    def loss(params, x):
        encoded = jnp.tanh(x @ params["embed"])
        return through(lambda w, x: layer(w, x * encoded), params["layers"], x).sum()

    table = ol.layerwise(ol.adamw(0.1), loss).describe(model(stack(32)), BATCH)
    assert f" {(32 + 1) * 2 * 8 * 2 / 1000:.1f} kB  layers/" in table


def test_describe():
    described = ol.layerwise(ol.adamw(0.1), loss_fn, micro_batches=2).describe
    assert described(model(stack(6)), BATCH).splitlines() == [
        "Stage  Layers  Weights  Gradients  Saved inputs  Leaves",
        "    1            128 B      128 B          32 B  embed",
        "    2       6   6.1 kB     1.0 kB         192 B  layers/... (2 leaves)",
        "    3            128 B      128 B          32 B  head",
    ]


LARGE = 2**12
LITTLE_SAVED = {
    "a reshape": (
        functools.partial(
            loss_fn, prepare=lambda x: jax.tree.map(lambda y: y.reshape(8, *y.shape[2:]), x)
        ),
        jax.tree.map(lambda x: leaf(2, *x.shape), stack(4, LARGE)),
        "`reshape` stands between",
    ),
    "a condition": (
        lambda params, x: jax.lax.cond(x.sum() > 0, loss_fn, loss_fn, params, x),
        stack(8, LARGE),
        "`cond` stands between",
    ),
    "a penalty": (
        lambda params, x: loss_fn(params, x) + optax.tree.norm(params),
        stack(8, LARGE),
        "stacked, but also used outside one scan",
    ),
    "no numbers": (
        functools.partial(loss_fn, prepare=lambda x: list(x.values())),
        dict(zip("abcdefgh", layers(8, LARGE), strict=True)),
        "number them in the tree",
    ),
}


@pytest.mark.parametrize("name", LITTLE_SAVED)
def test_a_large_model_that_one_stage_holds_gets_a_warning_with_the_reason(name):
    def trace_step(loss, layers):
        trainer, inputs = ol.layerwise(ol.adamw(0.1), loss), (model(layers, LARGE), leaf(2, LARGE))
        jax.eval_shape(trainer.step, inputs[0], jax.eval_shape(trainer.init, *inputs), inputs[1])

    loss, layers, reason = LITTLE_SAVED[name]
    with pytest.warns(UserWarning, match=f"saves little memory.*{reason}"):
        trace_step(loss, layers)
    trace_step(loss_fn, stack(8, LARGE))
