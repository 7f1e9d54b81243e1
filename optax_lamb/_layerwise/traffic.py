"""Moves whole arrays between the host's memory and the device, while a stage works.

The layers of a scan are slices of such arrays, and `streaming.py` moves those.
"""

from collections.abc import Callable

import jax

from optax_lamb._base.arrays import is_on_host, on_device, on_host
from optax_lamb._base.trees import Tree
from optax_lamb._base.xla_hints import together
from optax_lamb._layerwise.streaming import Arrays


class Traffic:
    """The transfers of one traced step. An array has the same key in every dictionary.

    XLA orders its work only by what depends on what. So each transfer lies between two barriers,
    which are those before and after the work that should hide it.

    Attributes:
        sent: The arrays that have arrived on the host.
    """

    def __init__(self) -> None:
        self.sent: Arrays = {}
        self._fetched: Arrays = {}  # The device's copies of some host arrays.
        self._unsent: Arrays = {}

    def send(self, arrays: Arrays) -> None:
        """They go to the host during the next work."""
        self._unsent |= arrays

    def at_hand(self, arrays: Arrays) -> Arrays:
        """On the device. Those that have not been fetched ahead come now."""
        return {k: on_device(x) for k, x in self._nearest(arrays).items()}

    def load(self, arrays: Arrays, after: Tree = None) -> tuple[Arrays, Tree]:
        """`at_hand` for the inputs of a stage, which are not ready until `after` is.

        The barrier keeps XLA from fetching or gathering the weights early. It also keeps XLA from
        reusing the forward pass, which would keep the activations of all stages.
        """
        inputs, after = together(self._nearest(arrays), after)
        inputs = jax.tree.map(on_device, inputs)
        self._fetched |= {k: inputs[k] for k, x in arrays.items() if is_on_host(x)}
        return inputs, after

    def during(self, work: Callable[..., Tree], inputs: tuple[Tree, ...], coming: Arrays) -> Tree:
        """`work(*inputs)`. Meanwhile the unsent arrays leave, and the `coming` ones are fetched."""
        coming = self._nearest({k: x for k, x in coming.items() if is_on_host(x)})
        if not (coming or self._unsent):
            self._fetched = {}
            return work(*inputs)
        # These are lists, since JAX cannot sort keys of several types.
        arriving, leaving = list(coming.values()), list(self._unsent.values())
        inputs, arriving, leaving = together(inputs, arriving, leaving)
        arriving, leaving = list(map(on_device, arriving)), list(map(on_host, leaving))
        results, structure = jax.tree.flatten(work(*inputs))
        # Each host array in a barrier adds to the time that XLA takes for all the others.
        computed = {i: x for i, x in enumerate(results) if not is_on_host(x)}
        computed, arriving, leaving = together(computed, arriving, leaving)
        self.sent |= zip(self._unsent, leaving, strict=True)
        self._fetched, self._unsent = dict(zip(coming, arriving, strict=True)), {}
        return jax.tree.unflatten(structure, [computed.get(i, x) for i, x in enumerate(results)])

    def finish_sending(self, then: Tree) -> Tree:
        """The same tree, once the unsent arrays have left. Their memory is then free."""
        fetched = self._fetched
        then = self.during(lambda x: x, (then,), {})
        self._fetched = fetched
        return then

    def _nearest(self, arrays: Arrays) -> Arrays:
        return {k: self._fetched.get(k, x) for k, x in arrays.items()}
