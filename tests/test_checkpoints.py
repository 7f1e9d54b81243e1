import os
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import chex
import flax
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization

import checkpoint_cases
import nnx_cases
import optax_lamb as ol
from checkpoint_cases import CASES, RATE, inputs, template
from helpers import (
    BF16,
    assert_close,
    assert_same_bits,
    gradients,
    masters,
    random_tree,
    relative_distance,
    run,
    stepper,
)

SAVED = Path(__file__).parent / "saved_states"


def test_a_run_resumed_in_a_new_process_equals_the_unbroken_one(tmp_path):
    middles, ends = {}, {}
    for name, tx in CASES.items():
        (params, grads), step = inputs(name), jax.jit(stepper(tx))
        middle = middles[name] = run(tx, params, grads[:2], compiler=lambda _, f=step: f)
        end = run(tx, middle[0], grads[2:], middle[1], lambda _, f=step: f)
        ends |= {f"orbax {name}": end, f"flax {name}": end}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "orbax", middles)
    (tmp_path / "flax").write_bytes(serialization.to_bytes(middles))
    env = {"JAX_COMPILATION_CACHE_DIR": jax.config.jax_compilation_cache_dir, **os.environ}
    env["JAX_NUM_CPU_DEVICES"] = str(jax.config.jax_num_cpu_devices)  # So that its programs fit.
    subprocess.run([sys.executable, checkpoint_cases.__file__, tmp_path], check=True, env=env)
    assert_same_bits(serialization.from_bytes(ends, (tmp_path / "ends").read_bytes()), ends)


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
    with ocp.StandardCheckpointer() as checkpointer:
        ol.check_saved_state(checkpointer.metadata(SAVED / "nnx-lamb").item_metadata, target)
        saved = checkpointer.restore(SAVED / "nnx-lamb", target)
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


@pytest.mark.skipif(flax.__version__ == "0.12.0", reason="It has no abstract variable of None.")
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


def resume_as_tunix_does(path, modules, mesh):
    target = nnx.state(modules)
    args = ocp.checkpoint_utils.construct_restore_args(target, nnx.get_named_sharding(target, mesh))
    with ocp.PyTreeCheckpointer() as checkpointer:
        restored = checkpointer.restore(path, item=target, restore_args=args)
    nnx.update(modules, restored)


@pytest.mark.parametrize("converted", [False, True], ids=["new", "converted"])
@pytest.mark.parametrize("storage", ["float32", "stochastic"])
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_an_nnx_optimizer_on_a_mesh_resumes_by_its_named_shardings(
    kind, storage, converted, tmp_path
):
    if flax.__version__ == "0.12.0" and kind == jax.sharding.AxisType.Explicit:
        pytest.skip("This Flax cannot build a layer on explicit axes.")
    mesh = jax.make_mesh((2,), ("x",), (kind,), devices=jax.devices("cpu")[:2])
    tx = ol.adamw(0.01, master_weights=storage)
    with jax.set_mesh(mesh):
        unbroken, resumed = (nnx_cases.build((None, "x"), tx) for _ in range(2))
        if converted:
            model, optimizer = resumed
            _, optimizer.opt_state = ol.convert_state(optimizer.opt_state, nnx.state(model), tx)
        nnx_cases.step(*unbroken)
        ocp.PyTreeCheckpointer().save(tmp_path / "run", nnx.state(unbroken))
        resume_as_tunix_does(tmp_path / "run", resumed, mesh)
        for modules in (unbroken, resumed):
            nnx_cases.step(*modules)
    assert_same_bits(*(jax.tree.leaves(nnx.state(x)) for x in (resumed, unbroken)))
    assert resumed[1].opt_state.inner_state.mu["full"]["kernel"][...].sharding.spec[1] == "x"


def test_a_released_nnx_checkpoint_resumes_on_a_mesh_by_its_named_shardings():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "x")
    with jax.set_mesh(mesh):
        found, wanted = (nnx_cases.build((None, "x")) for _ in range(2))
        resume_as_tunix_does(SAVED / "nnx-lamb", {"before": found, "after": wanted}, mesh)
        assert_takes_the_known_step(found, wanted)


@pytest.mark.skipif(flax.__version__ == "0.12.0", reason="It has no abstract variable of None.")
def test_an_nnx_optimizer_made_under_jit_resumes_by_the_shardings_of_its_arrays():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "x")

    def build():
        return nnx_cases.build((None, "x"))

    graph, abstract = nnx.get_abstract_model(build, mesh)
    with jax.set_mesh(mesh):
        shardings = nnx.get_named_sharding(abstract, mesh)
        state = jax.jit(lambda: nnx.state(build()), out_shardings=shardings)()
        target = dict.fromkeys(["before", "after"], state)
        args = ocp.checkpoint_utils.construct_restore_args(target)
        saved = ocp.PyTreeCheckpointer().restore(SAVED / "nnx-lamb", item=target, restore_args=args)
        assert_takes_the_known_step(*(nnx.merge(graph, saved[when]) for when in target))


def test_restoring_onto_another_mesh(tmp_path):
    shapes, tx, devices = {"kernel": (16, 8), "bias": (8,)}, ol.lamb(0.01), jax.devices("cpu")
    params, grads = random_tree(0, BF16, shapes), gradients(4, BF16, shapes)

    def put(tree, devices):
        mesh = jax.sharding.Mesh(devices, "x")
        specs = jax.tree.map(lambda x: jax.P("x") if x.shape in shapes.values() else jax.P(), tree)
        return jax.device_put(tree, jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs))

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", run(tx, *put((params, grads[:2]), devices)))
        checkpointer.wait_until_finished()
        middle = checkpointer.restore(tmp_path / "run", put((params, tx.init(params)), devices[:2]))
    assert len(middle[1].residual["kernel"].sharding.device_set) == 2
    found = run(tx, middle[0], put(grads[2:], devices[:2]), middle[1])
    assert_close(masters(found), masters(run(tx, params, grads)))


def test_packed_adamw_saved_on_four_devices_resumes_on_one_with_the_same_bits(tmp_path):
    shapes, devices = {"kernel": (64, 48), "bias": (48,)}, jax.devices("cpu")
    tx = ol.adamw(0.01, master_weights="split8", moment_dtype="packed2")
    params, grads = jax.device_put(
        (random_tree(0, BF16, shapes), gradients(6, BF16, shapes)), devices[0]
    )
    split = jax.NamedSharding(jax.sharding.Mesh(devices[:4], "x"), jax.P("x"))
    middle = run(tx, *jax.device_put((params, grads[:3]), split))
    assert middle[1].inner_state.packed2["kernel"].sharding == split
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", middle)
        checkpointer.wait_until_finished()
        target = jax.device_put((params, tx.init(params)), devices[0])
        middle = checkpointer.restore(tmp_path / "run", target)
    assert_same_bits(run(tx, middle[0], grads[3:], middle[1]), run(tx, params, grads))


def test_a_released_pickle_finds_its_classes():
    """A pickle names the module of each class. This one holds the four of format 1."""
    both = optax.partition({"a": ol.lamb(0.1), "b": ol.momentum_sgd(0.1)}, {"a": "a", "b": "b"})
    tx = ol.with_loss_scaling(both, initial_scale=1)
    params = {"a": np.float16([1, 2]), "b": np.float16([3])}
    wanted = jax.jit(tx.update)(params, tx.init(params), params)[1]
    found = pickle.loads((SAVED / "every-class.pickle").read_bytes())
    assert_close(masters((params, found)), masters((params, wanted)))
    assert jax.tree.structure(found) == jax.tree.structure(wanted)
    assert b"optax_lamb._" not in pickle.dumps(wanted)


def test_a_state_from_init_pickles_without_its_options():
    state = ol.with_loss_scaling(ol.momentum_sgd(lambda count: 0.1)).init(np.ones(1, BF16))
    assert_same_bits(pickle.loads(pickle.dumps(state)), state)
    assert b"optax_lamb._" not in pickle.dumps(state)
