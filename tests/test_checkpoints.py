import subprocess
import sys
from pathlib import Path

import chex
import jax
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import checkpoint_cases
import optax_lamb as ol
from checkpoint_cases import CASES, inputs, template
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
    subprocess.run([sys.executable, checkpoint_cases.__file__, tmp_path], check=True)
    assert_same_bits(serialization.from_bytes(ends, (tmp_path / "ends").read_bytes()), ends)


@pytest.mark.parametrize("name", CASES)
def test_a_released_state_loads_and_takes_its_known_step(name):
    """These files are the format. Never write them again; add new ones beside them."""
    data = (SAVED / f"{name}.msgpack").read_bytes()
    target = {"before": template(name), "grads": template(name)[0], "after": template(name)}
    chex.assert_trees_all_equal_shapes_and_dtypes(
        serialization.msgpack_restore(data), serialization.to_state_dict(target)
    )
    saved = serialization.from_bytes(target, data)
    params, state = run(CASES[name], saved["before"][0], [saved["grads"]], saved["before"][1])
    assert_close(masters((params, state)), masters(saved["after"]))
    pairs = zip(jax.tree.leaves_with_path(state), jax.tree.leaves(saved["after"][1]), strict=True)
    for (path, found), wanted in pairs:
        if "residual" not in str(path):  # It was compared as part of the master.
            assert_close(found, wanted)
    ids = (optax.tree.get(x, "leaf_ids") for x in (state, template(name)[1]))
    assert_same_bits(*ids)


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


def test_continuing_from_optax_lamb():
    params, grads = random_tree(0), gradients(6)
    theirs, ours = (f(checkpoint_cases.RATE, weight_decay=0.1) for f in (optax.lamb, ol.lamb))
    middle, old = run(theirs, params, grads[:3])
    state = optax.tree.set(ours.init(middle), **old[0]._asdict())
    assert_close(run(ours, middle, grads[3:], state)[0], run(theirs, params, grads)[0])
