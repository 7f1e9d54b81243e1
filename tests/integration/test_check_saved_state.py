"""Refusing a checkpoint that a restore would misread."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from flax.training.train_state import TrainState

import nnx_cases
import optax_lamb as ol
from helpers import BF16, F16, masters, random_tree, relative_distance, run

PARAMS = random_tree(0, BF16)
# Sets of options that differ in one way, by the words that the error has for each.
MODES = {
    "storage": {
        "master_weights='float32'": ol.lamb(0.1),
        "master_weights='split'": ol.lamb(0.1, master_weights="split"),
        "master_weights='split8'": ol.lamb(0.1, master_weights="split8"),
        "master_weights='stochastic' or None": ol.lamb(0.1, master_weights="stochastic"),
    },
    "moments": {
        f"moment_dtype='{x}'": ol.with_loss_scaling(ol.adamw(0.1, moment_dtype=x))
        for x in ("float32", "bfloat16", "packed", "packed2")
    },
    "trace": {
        f"momentum_dtype='{x}'": ol.momentum_sgd(0.1, momentum_dtype=x)
        for x in ("float32", "bfloat16", "float16")
    },
}


def metadata_of(tree, path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)
        checkpointer.wait_until_finished()
        return checkpointer.metadata(path).item_metadata


@pytest.mark.parametrize("framework", ["optax", "nnx"])
@pytest.mark.parametrize("option", MODES)
def test_another_mode_is_refused_with_the_leaf_and_both_modes(option, framework, tmp_path):
    def tree_of(tx):
        return nnx.state(nnx_cases.build(tx=tx)) if framework == "nnx" else tx.init(PARAMS)

    trees = {name: tree_of(tx) for name, tx in MODES[option].items()}
    saved = {name: metadata_of(trees[name], tmp_path / str(i)) for i, name in enumerate(trees)}
    for old, new in itertools.product(trees, repeat=2):
        if old == new:
            assert ol.check_saved_state(saved[old], trees[new]) is None
            continue
        with pytest.raises(ValueError, match=rf"/bias' was saved as .*\({old}\), but .*\({new}\)"):
            ol.check_saved_state(saved[old], trees[new])


def test_without_the_check_orbax_misreads_such_a_state(tmp_path):
    end = run(ol.lamb(1e-3, master_weights="split8"), PARAMS, [PARAMS])
    saved, target = metadata_of(end, tmp_path / "run"), (PARAMS, ol.lamb(1e-3).init(PARAMS))
    misread = ocp.StandardCheckpointer().restore(tmp_path / "run", target)
    assert relative_distance(masters(misread), masters(end), PARAMS) > 0.5
    with pytest.raises(ValueError, match="'1/residual/bias'"):
        ol.check_saved_state(saved, target)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bias": jnp.ones(8, BF16)}, r"bias' was saved with shape \(7,\), but .* \(8,\)"),
        ({"bias": jnp.ones(7, F16)}, "'0/bias' was saved as bfloat16, but the target has float16"),
        ({"bias": None}, "bias' was saved as float32 .*, but the target has None"),
        ({"new": jnp.ones(1)}, "new' was saved as None, but the target has float32"),
    ],
)
def test_another_model_is_refused(change, message):
    saved, target = ((x, ol.adamw(0.1).init(x)) for x in (PARAMS, PARAMS | change))
    with pytest.raises(ValueError, match=message):
        ol.check_saved_state(saved, target)


def test_a_parameter_named_like_a_field_is_no_mode():
    saved, target = ({"residual": {"value": jnp.ones(1, x)}} for x in (jnp.float32, jnp.int8))
    with pytest.raises(ValueError, match="saved as float32, but the target has int8"):
        ol.check_saved_state(saved, target)


def test_all_that_is_usually_saved_with_a_state_passes(tmp_path):
    frozen = {name: name == "bias" for name in PARAMS}
    tx = optax.transforms.selective_transform(ol.lamb(0.1), freeze_mask=frozen)
    fresh = TrainState.create(apply_fn=None, params=PARAMS, tx=tx)  # Its step is a Python int.
    later = jax.jit(lambda x: x.apply_gradients(grads=PARAMS))(fresh)
    others = {"key": jax.random.key(0), "losses": np.zeros(3), "epoch": 2, "best": 0.5}
    for i, (saved, target) in enumerate([(fresh, later), (later, fresh)]):
        metadata = metadata_of((saved, others), tmp_path / str(i))
        ol.check_saved_state(metadata, (target, others))
        ol.check_saved_state(metadata.tree, (jax.eval_shape(lambda x: x, target), others))
        ol.check_saved_state(serialization.msgpack_restore(serialization.to_bytes(saved)), target)


def test_something_that_is_no_tree_of_arrays_does_not_pass(tmp_path):
    metadata_of(PARAMS, tmp_path / "run")
    for saved in (None, tmp_path / "run", ocp.StandardCheckpointer().metadata(tmp_path / "run")):
        with pytest.raises(TypeError, match=r"`saved` holds nothing.*item_metadata"):
            ol.check_saved_state(saved, PARAMS)


def test_a_new_manager_or_a_composite_gets_a_remedy_that_works(tmp_path):
    state, save = ol.lamb(0.1).init(PARAMS), ocp.args.StandardSave
    for name, args in [("one", save(state)), ("several", ocp.args.Composite(state=save(state)))]:
        with ocp.CheckpointManager(tmp_path / name) as manager:
            manager.save(1, args=args)

    def metadata(name, **options):
        with ocp.CheckpointManager(tmp_path / name, **options) as manager:
            return manager.item_metadata(1)

    with pytest.raises(TypeError, match=r"Composite of the items \['state'\].*\[name\]"):
        ol.check_saved_state(metadata("several"), {"state": state})
    for saved in (metadata("one"), metadata("several")["state"]):
        with pytest.raises(TypeError, match=r"item_handlers=ocp.StandardCheckpointHandler\(\)"):
            ol.check_saved_state(saved, state)
    handler = ocp.StandardCheckpointHandler()
    ol.check_saved_state(metadata("one", item_handlers=handler), state)
    ol.check_saved_state(metadata("several", item_handlers={"state": handler})["state"], state)
