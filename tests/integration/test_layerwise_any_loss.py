"""`layerwise` takes the standard step on models that are drawn at random, wherever it cuts them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import optax_lamb as ol
from helpers import assert_close, relative_distance
from layered_model import assert_takes_the_usual_steps, train, train_as_usual
from optax_lamb._layerwise import stages

WIDTH, ROWS = 4, 6


@jax.custom_jvp
def straight_through(value, proxy):
    return value


straight_through.defjvp(lambda primals, tangents: (primals[0], tangents[0] + tangents[1]))


@jax.custom_vjp
def penalised(x, weight):
    """The weight has a gradient that depends neither on its value nor on the cotangent."""
    return x


penalised.defvjp(lambda x, weight: (x, weight), lambda weight, g: (g, jnp.full_like(weight, 0.01)))


@jax.custom_vjp
def with_clipped_gradient(x):
    return x


with_clipped_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.02, 0.02),))


def without_a_derivative(x):
    return lax.while_loop(lambda y: abs(y).max() > 0.5, lambda y: y / 2, x)


LINEAR_USES = [
    lambda x, w: x + jnp.tanh(x * w),
    jax.jit(lambda x, w: x * jnp.cos(w / 2)),
    lambda x, w: straight_through(jnp.sin(x), jnp.broadcast_to(w, x.shape)),
    lambda x, w: lax.cond(x.sum() > 0, jnp.add, jnp.subtract, x, jnp.sin(w)),
    lambda x, w: x * lax.stop_gradient(w),
    lambda x, w: x * w + without_a_derivative(lax.stop_gradient(x * w)),
    lambda x, w: x,
]
NONLINEAR_USES = [penalised, lambda x, w: with_clipped_gradient(x) * with_clipped_gradient(w)]


class Model:
    """A chain of sections, each of which is a function `(params, x, context) -> x`."""

    def __init__(self, seed, is_linear=False):
        self.rng, self.params, self.stacks = np.random.default_rng(seed), {}, []
        self.uses = LINEAR_USES + ([] if is_linear else NONLINEAR_USES)
        self.params["tied"], self.params["unused"] = self.array(WIDTH), self.array(WIDTH)
        kinds = self.rng.choice(["unrolled", "scanned", "scanned"], self.rng.integers(1, 4))
        self.sections = [
            self.wrapped(getattr(self, x)(f"{x}{'abc'[i]}")) for i, x in enumerate(kinds)
        ]
        self.casts_first, self.has_penalty = self.chance(0.3), self.chance(0.2)
        self.loss_fn = self.wrapped(self.loss)

    def array(self, *shape):
        return self.rng.normal(1, 0.3, shape).astype(np.float32)

    def chance(self, probability):
        return self.rng.random() < probability

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def wrapped(self, function):
        return self.pick([lambda f: f, lambda f: f, jax.jit, jax.checkpoint])(function)

    def block(self):
        first, second = self.pick(self.uses[:4]), self.pick(self.uses)
        return self.wrapped(lambda weights, x: second(first(x, weights["w"]), weights["b"]))

    def unrolled(self, name):
        depth = self.rng.integers(1, 4)
        self.params[name] = [{"w": self.array(WIDTH), "b": self.array(WIDTH)} for _ in range(depth)]
        blocks, order = (
            [self.block() for _ in range(depth)],
            [*range(depth)] + [0] * self.chance(0.3),
        )
        ties = [self.chance(0.3) for _ in order]

        def section(params, x, context):
            for i, is_tied in zip(order, ties, strict=True):
                x = blocks[i](params[name][i], x * params["tied"] if is_tied else x)
            return x + 0.1 * context["early"], x.std()

        return section

    def scanned(self, name):
        if self.stacks and self.chance(0.25):  # A stack that is used twice.
            name, depth, axis = self.pick(self.stacks)
        else:
            depth, axis = self.rng.integers(1, 4), self.rng.integers(2)
            shape = (WIDTH, depth) if axis else (depth, WIDTH)
            self.params[name] = {"w": self.array(*shape), "b": self.array(*shape)}
            self.stacks.append((name, depth, axis))
        block, reverse = self.block(), bool(self.chance(0.4))
        has = {x: self.chance(0.4) for x in ("constant", "data", "key", "outputs", "computed")}

        def section(params, x, context):
            stack = jax.tree.map(lambda w: jnp.moveaxis(w, axis, 0), params[name])
            stack["b"] = stack["b"] * params["tied"] if has["computed"] else stack["b"]
            constant = jnp.cos(params["tied"]) if has["constant"] else 1.0
            for_each = jnp.arange(1, depth + 1)[:, None, None] * x / 10 if has["data"] else None

            def body(carry, own):
                (x, count, key), (weights, data) = carry, own
                x = block(weights, x) * constant + 0.1 * count * context["early"]
                key, now = jax.random.split(key)
                x = x * jax.random.bernoulli(now, 0.8, x.shape) if has["key"] else x
                x = x if data is None else x + data
                return (x, count + 1, key), (jnp.sin(x).mean(), x.max(), weights)

            start = x if self.starts_from_data(name) else jnp.broadcast_to(params["tied"], x.shape)
            carry, (means, peaks, _) = lax.scan(
                body, (start, 0, context["key"]), (stack, for_each), reverse=reverse
            )
            return carry[0] + x * (
                means * jnp.arange(depth) if has["outputs"] else means[:1] * 0
            ).sum(), peaks

        return section

    def starts_from_data(self, name):
        return name != "scannedb"

    def loss(self, params, batch, table):
        if self.casts_first:
            params = jax.tree.map(
                lambda w: w.astype(jnp.complex64).real if w.ndim < 2 else w, params
            )
        x = batch["x"] * params["tied"] + table
        context, found = {"early": jnp.sin(x), "key": batch["key"]}, []
        for section in self.sections:
            x, aux = section(params, x, context)
            found.append(aux)
        loss = (jnp.sin(x * params["tied"]) * batch["real"]).sum() / (1 + batch["real"].sum())
        penalty = 1e-2 * optax.tree.norm(params, squared=True) if self.has_penalty else 0
        return loss + penalty, (found, optax.tree.sum(params), 7)

    def inputs(self):
        """Two batches, and the further arguments."""
        batches = [
            {"x": self.array(ROWS, WIDTH) - 1, "real": self.array(ROWS, WIDTH) > 0.8, "key": key}
            for key in jax.random.split(jax.random.key(0))
        ]
        return batches, (self.array(WIDTH) / 10,)


@pytest.mark.parametrize("seed", range(40))
def test_a_random_model_takes_the_standard_step(seed):
    # A derivative that is not linear in its cotangent has no weighted mean to compare with.
    model = Model(seed, is_linear=(is_weighted := seed % 4 == 0))
    options = {
        "micro_batches": model.pick([None, 1, 2, 3]),
        "max_norm": model.pick([None, 0.05]),
        "weight_fn": (lambda batch: batch["real"].sum()) if is_weighted else None,
    }
    tx = model.pick([ol.momentum_sgd(0.1, weight_decay=0.1), optax.sgd(0.1, 0.5)])
    assert_takes_the_usual_steps(
        tx, model.loss_fn, model.params, *model.inputs(), has_aux=True, **options
    )


@pytest.mark.parametrize("seed", range(100, 108))
def test_other_cuts_change_no_result(seed, monkeypatch):
    model, tx = Model(seed), ol.lamb(0.05, eps=1e-2, weight_decay=0.1)
    batches, args = model.inputs()

    def at_random(_, operations):
        return set(model.rng.choice(len(operations), len(operations) // 4).tolist())

    runs, lengths = [], set()
    for choose in (stages.choose_cuts, lambda *_: set(), at_random):
        monkeypatch.setattr(stages, "choose_cuts", choose)
        trainer = ol.layerwise(tx, model.loss_fn, has_aux=True, micro_batches=[None, 2][seed % 2])
        lengths.add(len(trainer.describe(model.params, batches[0], *args).splitlines()))
        params, state, report = train(trainer, model.params, batches, args=args)
        runs.append((params, (ol.trust_ratios(state, params), report[:3])))
    assert len(lengths) > 1
    for params, others in runs[1:]:
        assert relative_distance(params, runs[0][0], model.params) < 1e-4
        assert_close(others, runs[0][1], 1e-4)


@pytest.mark.parametrize("seed", range(200, 210))
def test_frozen_leaves_under_any_labels_stay_and_do_not_count_in_the_norm(seed):
    model = Model(seed)
    paths = [path for path, _ in jax.tree.leaves_with_path(model.params)]
    part = model.pick([slice(None), slice(-1, None), slice(-2, None), slice(1)])
    frozen = {path[part] for path in paths if model.chance(0.3)} - {paths[-2][part]}

    def labels(tree):
        return jax.tree.map_with_path(lambda path, _: path[part] in frozen, tree)

    def with_frozen_leaves(params, *others):
        stopped = jax.tree.map(
            lambda x, y: lax.stop_gradient(x) if y else x, params, labels(params)
        )
        return model.loss_fn(stopped, *others)

    groups = {True: optax.set_to_zero(), False: ol.momentum_sgd(0.1, weight_decay=0.1)}
    tx = optax.partition(groups, labels if model.chance(0.75) else labels(model.params))
    (batches, args), options = model.inputs(), {"has_aux": True, "max_norm": 0.05}
    found = train(ol.layerwise(tx, model.loss_fn, **options), model.params, batches, args=args)
    usual = functools.partial(train_as_usual, loss_fn=with_frozen_leaves, args=args, **options)
    wanted = usual(tx, model.params, batches)
    assert_close(found[0], wanted[0], 1e-5)
    assert found[2].grad_norm == pytest.approx(float(wanted[2].grad_norm), rel=1e-4)
