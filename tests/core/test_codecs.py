"""What every codec gets from the rest of the package, including three that it has never seen."""

from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_lamb as ol
from codec_table import BUFFERS, MASTERS, MOMENTS, TRACES, BufferRow, MasterRow
from helpers import BF16, F32, assert_close, gradients, masters, random_tree, run
from optax_lamb._storage import registry
from optax_lamb._storage.buffers import BufferCodec
from optax_lamb._storage.masters import MasterCodec

SHAPES = {"kernel": (8, 16)}
PARAMS, GRADS = random_tree(0, BF16, SHAPES), gradients(3, BF16, SHAPES)


class KahanResidual(MasterCodec):
    option = "kahan"
    residual_dtype = np.dtype(BF16)

    def join(self, param, residual, dtype):
        master = param + residual.astype(F32)
        return jnp.where(self.nearest_param(master, dtype) == param, master, param)

    def split(self, master, param, dtype):
        return (master - param).astype(BF16)

    def start(self, param, noise, dtype):
        return (param * noise.view(jnp.int32) * 2.0**-40).astype(BF16)


def upper_half(x):
    return (x.astype(F32).view(jnp.uint32) + 2**15) >> 16


class UpperHalves(BufferCodec):
    """It has the dtype of saved `"packed"` moments, and must not be taken for them."""

    option = "upper"
    stored_dtype = np.dtype(np.uint16)

    def decode(self, stored, for_norm=False):
        return tuple((x.astype(jnp.uint32) << 16).view(F32) for x in stored)

    def store(self, values):
        return tuple(upper_half(x).astype(jnp.uint16) for x in values)


class PairState(NamedTuple):
    count: jax.Array
    pairs: object


class Pairs(BufferCodec):
    option = "pairs"
    stored_dtype = np.dtype(np.uint32)
    state_class = PairState
    serves = ("moments",)

    def decode(self, stored, for_norm=False):
        return (stored[0] >> 16 << 16).view(F32), (stored[0] << 16).view(F32)

    def store(self, values):
        return (upper_half(values[0]) << 16 | upper_half(values[1]),)


ALL_MASTERS = MASTERS | {"kahan": MasterRow(2, 2**-16)}
ALL_BUFFERS = BUFFERS | {"upper": BufferRow(4, 2, 2**-8), "pairs": BufferRow(4, None, 2**-8)}
# The optimizer, the argument, the option, and the bytes of state per parameter.
MODES = [(ol.adamw, "master_weights", k, 8 + x.residual_bytes) for k, x in ALL_MASTERS.items()]
MODES += [
    (ol.adamw, "moment_dtype", k, 4 + ALL_BUFFERS[k][0]) for k in [*MOMENTS, "upper", "pairs"]
]
MODES += [(ol.momentum_sgd, "momentum_dtype", k, 4 + ALL_BUFFERS[k][1]) for k in [*TRACES, "upper"]]
every_mode = pytest.mark.parametrize(("factory", "argument", "option", "size"), MODES)


@pytest.fixture
def new_codecs():
    with (
        mock.patch.dict(registry.MASTER_CODECS, kahan=KahanResidual),
        mock.patch.dict(registry.BUFFER_CODECS, upper=UpperHalves(), pairs=Pairs()),
    ):
        yield


@pytest.fixture(scope="module")
def halfway():
    return {
        factory: run(factory(0.01, dither=False), PARAMS, GRADS[:2])
        for factory in (ol.adamw, ol.momentum_sgd)
    }


def test_the_table_has_a_row_for_every_codec():
    assert (set(registry.MASTER_CODECS), set(registry.BUFFER_CODECS)) == (
        set(MASTERS),
        {*BUFFERS, "packed"},  # That one only opens saved states.
    )


@every_mode
def test_a_run_moves_into_it_steps_and_comes_back(
    factory, argument, option, size, halfway, new_codecs
):
    error = (ALL_MASTERS if argument == "master_weights" else ALL_BUFFERS)[option].error
    default, tx = factory(0.01), factory(0.01, **{argument: option})
    params, state = ol.convert_state(halfway[factory][1], halfway[factory][0], tx)
    assert sum(x.nbytes for x in jax.tree.leaves(state) if x.ndim) == size * params["kernel"].size

    def in_default(params, state):
        params, state = ol.convert_state(state, params, default)
        return masters((params, state)), state.inner_state

    assert_close(in_default(params, state), in_default(*halfway[factory]), error)
    # The default takes the same step from the same values, so only the next rounding differs.
    same_params, same_state = ol.convert_state(state, params, default)
    wanted = run(default, same_params, GRADS[2:], same_state)
    found = in_default(*run(tx, params, GRADS[2:], state))
    assert_close(found, in_default(*wanted), max(2 * error, 2e-6))


@every_mode
def test_the_errors_know_it(factory, argument, option, size, new_codecs):
    with pytest.raises(ValueError, match=rf"`{argument}` must be .*{option!r}"):
        factory(0.01, **{argument: "other"})
    if option != "float32":
        state, default = factory(0.01, **{argument: option}).init(PARAMS), factory(0.01)
        with pytest.raises(ValueError, match=rf"kernel' was saved as \w+ \({argument}=.*{option}"):
            ol.check_saved_state(state, default.init(PARAMS))
        with pytest.raises((TypeError, ValueError), match="`convert_state`"):
            default.update(PARAMS, state, PARAMS)


def test_a_new_master_codec_can_be_set_dithered_and_checked(new_codecs):
    tx = ol.adamw(1e-5, master_weights="kahan", moment_dtype="pairs")
    state, weights = tx.init(PARAMS), random_tree(0, F32, SHAPES)
    dithered = masters((PARAMS, state))["kernel"]
    assert (dithered != PARAMS["kernel"]).mean() > 0.9
    assert (dithered.astype(BF16) == PARAMS["kernel"]).all()
    assert_close(masters(ol.set_master_params(state, PARAMS, weights)), weights, 2**-16)
    ol.check_precision(ol.adamw(1e-3, master_weights="kahan"), PARAMS)


def test_a_state_can_tell_every_codec_from_the_others(new_codecs):
    marks = [
        x.residual_dtype for x in registry.MASTER_CODECS.values() if x.residual_dtype is not None
    ]
    marks += [(x.state_class, x.stored_dtype) for x in registry.BUFFER_CODECS.values()]
    assert len(set(map(str, marks))) == len(marks) == 11
