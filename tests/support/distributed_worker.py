"""One of two processes that train a sharded tree together, over loopback."""

import functools
import sys

import jax
import numpy as np
from jax._src.lib import _jax

from helpers import BF16, OPTIMIZERS, gradients, masters, random_tree, run

SIZES = {"up": (128, 128), "down": (128, 128), "stack": (8, 16, 64), "bias": (64,)}

if __name__ == "__main__":
    address, rank, folder = sys.argv[1:]
    jax.config.update("jax_platforms", "cpu")
    # Gloo would listen on the host name's address, and JAX has no public option to change that.
    gloo = _jax.make_gloo_tcp_collectives
    _jax.make_gloo_tcp_collectives = functools.partial(gloo, hostname="127.0.0.1")
    jax.distributed.initialize(
        address,
        2,
        int(rank),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
    trees = jax.device_get((random_tree(0, BF16, SIZES), gradients(2, BF16, SIZES)))
    found = masters(run(OPTIMIZERS["scaled"](0.01), *jax.device_put(trees, sharding)))
    np.savez(f"{folder}/{rank}.npz", **{name: x.addressable_data(0) for name, x in found.items()})
