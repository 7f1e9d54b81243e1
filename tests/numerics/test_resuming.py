"""A run that is saved and restored goes on as an unbroken one does."""

import os
import subprocess

import flax
import jax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization

import checkpoint_cases
import kept_programs
import nnx_cases
import optax_lamb as ol
from checkpoint_cases import CASES, inputs
from helpers import (
    BF16,
    assert_close,
    assert_same_bits,
    gradients,
    masters,
    random_tree,
    run,
    stepper,
)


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
    # With as many devices, it can use the programs that were compiled here.
    env = os.environ | {"JAX_NUM_CPU_DEVICES": str(jax.config.jax_num_cpu_devices)}
    subprocess.run(kept_programs.python(checkpoint_cases.__file__, tmp_path), check=True, env=env)
    assert_same_bits(serialization.from_bytes(ends, (tmp_path / "ends").read_bytes()), ends)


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
        nnx_cases.resume_as_tunix_does(tmp_path / "run", resumed, mesh)
        for modules in (unbroken, resumed):
            nnx_cases.step(*modules)
    assert_same_bits(*(jax.tree.leaves(nnx.state(x)) for x in (resumed, unbroken)))
    assert resumed[1].opt_state.inner_state.mu["full"]["kernel"][...].sharding.spec[1] == "x"


def test_an_nnx_optimizer_made_under_jit_resumes_by_its_named_shardings(tmp_path):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "x")

    def build():
        return nnx_cases.build((None, "x"))

    with jax.set_mesh(mesh):
        unbroken, resumed = (nnx.jit(build)() for _ in range(2))
        nnx_cases.step(*unbroken)
        ocp.PyTreeCheckpointer().save(tmp_path / "run", nnx.state(unbroken))
        nnx_cases.resume_as_tunix_does(tmp_path / "run", resumed, mesh)
        for modules in (unbroken, resumed):
            nnx_cases.step(*modules)
    assert_same_bits(*(jax.tree.leaves(nnx.state(x)) for x in (resumed, unbroken)))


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
