"""The states that releases have saved, in `tests/saved_states/`, open and go on."""

import pickle
from functools import partial

import chex
import jax
import numpy as np
import optax
import pytest
from flax import nnx, serialization

import layered_model
import nnx_cases
import optax_lamb as ol
from checkpoint_cases import CASES, RATE, inputs, template
from helpers import (
    BF16,
    assert_close,
    assert_same_bits,
    masters,
    relative_distance,
    run,
)
from manual import ROOT, defined_in

SAVED = ROOT / "tests/saved_states"
restore_nnx = defined_in("CHANGELOG.md")["restore_nnx"]


def load(file, run):
    """These files are the format. Never write them again; add new ones beside them."""
    data = (SAVED / f"{file}.msgpack").read_bytes()
    target = {"before": run, "grads": run[0], "after": run}
    chex.assert_trees_all_equal_shapes_and_dtypes(
        serialization.msgpack_restore(data), serialization.to_state_dict(target)
    )
    return serialization.from_bytes(target, data)


# The files with packed moments: their layout, and their optimizer but for that.
PACKED = {
    "lamb-split8": ("packed", partial(ol.lamb, RATE, weight_decay=0.01, master_weights="split8")),
    "own-adamw-2byte": ("packed", partial(ol.adamw, RATE, master_weights="stochastic")),
    "fp16-split8": ("packed", partial(ol.adamw, RATE, master_weights="split8")),
}
PACKED["lamb-split8-packed2"] = "packed2", PACKED["lamb-split8"][1]
PACKED["own-adamw-packed2"] = "packed2", PACKED["own-adamw-2byte"][1]


def assert_same_step_but_for_noise(before, found, wanted, make):
    """Each has rounded the same moments. Codes lie an eighth apart in scale, a quarter in ratio."""
    (_, ours), (_, theirs) = (ol.convert_state(x[1], x[0], make()) for x in (found, wanted))
    ours, theirs = (
        {field: jax.tree.leaves(optax.tree.get(x, field)) for field in ("count", "mu", "nu")}
        for x in (ours, theirs)
    )
    assert ours["count"] == theirs["count"]
    # So two roundings of `nu`, the scale's square, differ by at most (9 / 8)**2 - 1 = 0.266.
    chex.assert_trees_all_close(ours["nu"], theirs["nu"], rtol=0.27)
    assert relative_distance(ours["mu"], theirs["mu"], optax.tree.zeros_like(ours["mu"])) < 0.25
    assert relative_distance(masters(found), masters(wanted), masters(before)) < 0.25


@pytest.mark.parametrize("file", PACKED)
def test_a_released_packed_state_goes_on_as_packed2(file, released_noise):
    (layout, make), (params, _) = PACKED[file], inputs(file)
    old, tx = make(moment_dtype=layout), make(moment_dtype="packed2")
    saved = load(file, (params, old.init(params)))
    params, state = saved["before"]
    if layout == "packed":
        with pytest.raises(ValueError, match=r"only opens saved states.*convert_state.*packed2"):
            old.update(saved["grads"], state, params)
        params, state = ol.convert_state(state, params, tx)
        assert_same_bits(masters((params, state)), masters(saved["before"]))
    found = run(tx, params, [saved["grads"]], state)
    assert_same_step_but_for_noise(saved["before"], found, saved["after"], make)


@pytest.mark.parametrize("name", sorted(CASES.keys() - PACKED.keys()))
def test_a_released_state_loads_and_takes_its_known_step(name, released_noise):
    saved = load(name, template(name))
    params, state = run(CASES[name], saved["before"][0], [saved["grads"]], saved["before"][1])
    assert_close(masters((params, state)), masters(saved["after"]))
    pairs = zip(jax.tree.leaves_with_path(state), jax.tree.leaves(saved["after"][1]), strict=True)
    for (path, found), wanted in pairs:
        if "residual" not in str(path):  # It was compared as part of the master.
            assert_close(found, wanted)
    ids = (optax.tree.get(x, "leaf_ids") for x in (state, template(name)[1]))
    assert_same_bits(*ids)


def assert_resumes_the_released_nnx_run(graph, target):
    target = dict.fromkeys(["before", "after"], target)
    saved = restore_nnx(SAVED / "nnx-lamb", target)
    assert_takes_the_known_step(*(nnx.merge(graph, saved[when]) for when in target))


def assert_takes_the_known_step(found, wanted):
    nnx_cases.step(*found)
    found, wanted = (
        (ol.master_params(optimizer.opt_state, nnx.state(model)), optimizer.opt_state.inner_state)
        for model, optimizer in (found, wanted)
    )
    assert_close(jax.tree.leaves(found), jax.tree.leaves(wanted))


def test_a_released_nnx_checkpoint_loads_and_takes_its_known_step():
    assert_resumes_the_released_nnx_run(*nnx.split(nnx_cases.build()))


def test_the_migration_passes_over_no_array():
    target = nnx.state(nnx_cases.build(tx=ol.lamb(0.01, master_weights="stochastic")))
    with pytest.raises(ValueError, match="residual/half/bias' was saved as float32"):
        restore_nnx(SAVED / "nnx-lamb", dict.fromkeys(["before", "after"], target))


@pytest.mark.parametrize("form", ["opt_state", "nnx.state", "pure dictionary"])
def test_a_state_that_still_has_variables_of_none_goes_on(form):
    """These are the forms in which a released NNX state comes out of a pickle."""
    found, wanted = (nnx_cases.build() for _ in range(2))
    nnx_cases.step(*found)
    nnx_cases.step(*wanted)
    state = found[1].opt_state
    empty = jax.tree.map(lambda _: None, state.inner_state[0].mu["full"])
    found[1].opt_state = state._replace(residual=nnx.State({**state.residual, "full": empty}))
    if form != "opt_state":
        saved, found = nnx.state(found), nnx_cases.build()
        assert saved[1]["opt_state"]["residual"]["full"]
        saved = nnx.to_pure_dict(saved) if form == "pure dictionary" else saved
        defined_in("CHANGELOG.md")["update_nnx"](found, saved)
    nnx_cases.step(*wanted)
    assert_takes_the_known_step(found, wanted)


def load_nnx(file, when, tx):
    """The model and the optimizer in a file that holds them as a flat dictionary."""
    saved = serialization.msgpack_restore((SAVED / f"{file}.msgpack").read_bytes())[when]
    modules = nnx_cases.build(tx=tx)
    pairs, structure = jax.tree.flatten_with_path(nnx.state(modules))
    names = [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in pairs]
    fresh = dict(zip(names, (x for _, x in pairs), strict=True))
    chex.assert_trees_all_equal_shapes_and_dtypes(fresh, saved)
    nnx.update(modules, structure.unflatten([jax.numpy.asarray(saved[name]) for name in names]))
    return modules


def test_a_released_nnx_state_with_a_narrow_moment_takes_its_known_step(released_noise):
    found, wanted = (load_nnx("nnx-muon", when, nnx_cases.MUON) for when in ("before", "after"))
    nnx_cases.step(*found)
    assert_close(*(jax.tree.leaves(nnx.state(x)) for x in (found, wanted)))


@pytest.mark.parametrize(("layout", "factory"), [("packed", ol.adamw), ("packed2", ol.lamb)])
def test_a_released_packed_nnx_state_goes_on_as_packed2(layout, factory):
    def as_run(model, optimizer):
        return nnx.state(nnx.clone(model)), nnx.clone(optimizer).opt_state

    make = partial(factory, 0.01, master_weights="split8")
    (model, old), wanted = (
        load_nnx(f"nnx-{layout}", when, make(moment_dtype=layout)) for when in ("before", "after")
    )
    before = as_run(model, old)
    optimizer = nnx.Optimizer(model, make(moment_dtype="packed2"), wrt=nnx.Param)
    _, optimizer.opt_state = ol.convert_state(old.opt_state, nnx.state(model), optimizer.tx)
    nnx_cases.step(model, optimizer)
    assert_same_step_but_for_noise(before, as_run(model, optimizer), as_run(*wanted), make)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_it_loads_into_an_abstract_optimizer_under_a_mesh(kind):
    def build():
        return nnx_cases.build((None, "x"))

    mesh = jax.make_mesh((2,), ("x",), (kind,), devices=jax.devices("cpu")[:2])
    graph, target = nnx.get_abstract_model(build, mesh)
    with jax.set_mesh(mesh):
        assert_resumes_the_released_nnx_run(graph, target)
        nnx.eval_shape(nnx_cases.step, *nnx.eval_shape(build))
        made_in_jit = nnx.jit(build)()
    assert jax.tree.leaves(made_in_jit[1].opt_state.residual["full"]) == []


def test_a_released_nnx_checkpoint_resumes_on_a_mesh_by_its_named_shardings():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "x")
    with jax.set_mesh(mesh):
        found, wanted = (nnx_cases.build((None, "x")) for _ in range(2))
        nnx_cases.resume_as_tunix_does(
            SAVED / "nnx-lamb", {"before": found, "after": wanted}, mesh, partial_restore=True
        )
        assert_takes_the_known_step(found, wanted)


def test_a_released_pickle_finds_its_classes():
    """A pickle names the module of each class. This one holds the four of format 1."""
    both = optax.partition({"a": ol.lamb(0.1), "b": ol.momentum_sgd(0.1)}, {"a": "a", "b": "b"})
    tx = ol.with_loss_scaling(both, initial_scale=1)
    params = {"a": np.float16([1, 2]), "b": np.float16([3])}
    wanted = jax.jit(tx.update)(params, tx.init(params), params)[1]
    found = pickle.loads((SAVED / "every-class.pickle").read_bytes())
    assert_close(masters((params, found)), masters((params, wanted)))
    assert jax.tree.structure(found) == jax.tree.structure(wanted)


@pytest.mark.parametrize("name", [x for x in ol.__all__ if x.endswith("State")])
def test_a_state_class_is_plain_data_and_the_pickles_of_every_release_find_it(name):
    kind = getattr(ol, name)
    assert kind.__bases__ == (tuple,) and not hasattr(kind(*kind._fields), "__dict__")
    for module in ("optax_lamb", "optax_lamb._format"):
        assert pickle.loads(f"c{module}\n{name}\n.".encode()) is kind
    assert b"optax_lamb._format" in pickle.dumps(kind)


@pytest.mark.parametrize(
    "name",
    [
        "_loss_scaling.LossScaleState",
        "_master.MasterWeightsState",
        "_sgd.MomentumSgdState",
        "_trust.TrustRatioState",
    ],
)
def test_the_modules_that_the_oldest_pickles_name_have_their_classes(name):
    module, kind = name.split(".")
    assert pickle.loads(f"coptax_lamb.{module}\n{kind}\n.".encode()) is getattr(ol, kind)


(BATCH,) = layered_model.batches(1)


def test_a_released_layerwise_state_loads_and_takes_its_known_step():
    tx, params = ol.lamb(RATE, weight_decay=0.1, master_weights="split"), layered_model.model(BF16)
    trainer = layered_model.trainer(tx)
    target = dict.fromkeys(["before", "after"], (params, trainer.init(params, BATCH)))
    data = (SAVED / "layerwise-lamb.msgpack").read_bytes()
    ol.check_saved_state(serialization.msgpack_restore(data), target)
    saved = serialization.from_bytes(target, data)
    params, state = saved["before"]
    found = layered_model.train(trainer, params, layered_model.batches(3)[2:], state)[:2]
    assert relative_distance(*map(masters, (found, saved["after"], saved["before"]))) < 1e-3
    assert_close(*(ol.trust_ratios(x[1], x[0]) for x in (found, saved["after"])), 1e-3)


def test_a_released_layerwise_state_without_masters_opens_as_the_changelog_says():
    old, params = layered_model.trainer(optax.adamw(0.01)), layered_model.model(BF16)
    data = (SAVED / "layerwise-no-masters.msgpack").read_bytes()
    params, saved = serialization.from_bytes((params, old.init(layered_model.model(), BATCH)), data)
    new = layered_model.trainer(ol.adamw(0.01))
    params, state = ol.convert_state(saved, params, new, BATCH)
    for found, wanted in zip(state, saved, strict=True):
        assert_close(found.inner_state, wanted[0], 0)
    assert not layered_model.train(new, params, layered_model.batches(1), state)[2].skipped


def test_a_released_layerwise_run_with_keys_goes_on_by_the_changelogs_recipe():
    def layer(weights, x, batch):
        for key in weights["key"], batch["key"]:
            x = x * jax.random.bernoulli(key, 0.9, x.shape)
        return layered_model.layer(weights, x), x.std()

    def last(shared, x, batch):
        return (layered_model.last(shared, x, batch) * weight(batch), weight(batch)), x.mean()

    def weight(batch):
        return batch["weight"].sum()

    loss_fn = defined_in("CHANGELOG.md")["as_one_loss"](layered_model.first, layer, last)
    options = {"micro_batches": 2, "has_aux": True, "max_norm": 0.5, "weight_fn": weight}
    trainer = ol.layerwise(ol.adamw(0.01, master_weights="split"), loss_fn, **options)
    (shared, layers), batch = layered_model.model(BF16), layered_model.batches(3)[2]
    params, batch = (
        (shared, layers | {"key": jax.random.split(jax.random.key(0), 3)}),
        batch | {"key": jax.random.key(2)},
    )
    target = layered_model.as_data((params, trainer.init(params, batch)))
    target = {"before": target, "after": target, "report": (0, 0, 0)}
    saved = serialization.from_bytes(target, (SAVED / "layerwise-keys.msgpack").read_bytes())

    (shared, layers), state = saved["before"]
    params = shared, layers | {"key": jax.random.wrap_key_data(layers["key"])}
    *found, report = layered_model.as_data(layered_model.train(trainer, params, [batch], state))
    assert_same_bits(found[0][1]["key"], saved["after"][0][1]["key"])
    ends = [masters(x) for x in (found, saved["after"], saved["before"])]
    assert relative_distance(*[(x[0], x[1] | {"key": 0}) for x in ends]) < 1e-3
    assert_close((report.loss, report.aux[0].T, report.aux[1]), saved["report"], 1e-5)
