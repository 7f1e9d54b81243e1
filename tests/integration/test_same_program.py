"""Every process makes the same program, as JAX's cache of programs and a run on many hosts need."""

import functools
import os
import subprocess
import sys
import zlib

import jax
import optax
import pytest

import effort
import layered_model
import optax_lamb as ol
from helpers import BF16, HOST_MEMORY_WORKS, random_tree
from layered_model import DEPTH, WIDTH


def programs():
    """Those of `init` and `step`, for a scan and for a list, with logs and a frozen leaf."""
    lamb = ol.lamb(0.01, master_weights="split8", moment_dtype="packed2")
    tx = optax.selective_transform(lamb, freeze_mask=({"embed": False, "scale": True}, False))

    def layer(weights, x):
        return layered_model.layer(weights, x) + sum(weights[name] for name in "abcdef")

    loss_fn = functools.partial(layered_model.loss_fn, layer=layer)
    trainer = ol.layerwise(tx, loss_fn, micro_batches=2, max_norm=1.0, offload=True)
    scanned, (batch,) = layered_model.model(BF16), layered_model.batches(1)
    scanned[1].update(random_tree(2, BF16, dict.fromkeys("abcdef", (DEPTH, WIDTH))))
    for params in (scanned, layered_model.as_list(scanned)):
        yield jax.jit(trainer.init).lower(params, batch).as_text()
        yield jax.jit(trainer.step).lower(*trainer.restore_target(params, batch), batch).as_text()


@pytest.mark.skipif(not HOST_MEMORY_WORKS, reason="This jax cannot offload.")
def test_the_program_does_not_depend_on_the_order_of_a_set():
    def printed(hash_seed):
        environment = effort.low_in_a_new_process() | {"PYTHONHASHSEED": hash_seed}
        environment["PYTHONPATH"] = os.path.dirname(layered_model.__file__)
        return subprocess.check_output([sys.executable, __file__], env=environment, text=True)

    first, second = map(printed, "12")
    assert len(set(first.split())) == 4 and first == second


if __name__ == "__main__":
    for text in programs():
        print(zlib.crc32(text.encode()))
