"""Finding the parts of any nesting of Optax states."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax

from optax_lamb._tree import Tree, boxes
from optax_lamb._tree.paths import Path, is_absent, name_of, with_paths

REMEDY = "Pass the parameters that this state was made for."


class Slot(NamedTuple):
    """What an array of a state is, whatever wraps it."""

    kind: Any  # The named tuple that holds it, or None.
    field: str
    path: Path  # Within the field. For a buffer, that of its parameter.
    groups: Path  # The names on the way to it, such as the labels of `optax.partition`.

    def __str__(self) -> str:
        text = f"`{self.kind.__name__}.{self.field}`" if self.kind else "an array"
        text += f" of leaf '{name_of(self.path)}'" if self.path else ""
        return text + (f" in '{name_of(self.groups)}'" if self.groups else "")


def slots(state: Any, params: Tree) -> list[tuple[Slot, Any]]:
    """Every leaf of `state`, in order."""
    of_params = set(_node_types(jax.tree.structure(params)))

    def is_part(x: Any) -> bool:
        return isinstance(x, tuple) and hasattr(x, "_fields") and type(x) not in of_params

    def walk(node: Any, at: Slot) -> Iterator[tuple[Slot, Any]]:
        for path, x in with_paths(node, is_part):
            if is_part(x):
                groups = at.groups + tuple(key for key in path if not key.isdigit())
                for field, child in x._asdict().items():
                    kind, field = (None, "") if field == "inner_state" else (type(x), field)
                    yield from walk(child, Slot(kind, field, (), groups))
            elif not is_absent(x):
                yield at._replace(path=path), x

    return list(walk(state, Slot(None, "", (), ())))


def _node_types(treedef: Any) -> Iterator[type]:
    if node := treedef.node_data():
        yield node[0]
    for child in treedef.children():
        yield from _node_types(child)


def find(state: Any, kind: Any) -> list[Any]:
    """The outermost nodes of type `kind`, with arrays in place of any NNX variables."""

    def is_found(x: Any) -> bool:
        if isinstance(x, Mapping) and "rounding_step" in x:
            raise TypeError(
                "`state` has lost its classes, as in `nnx.state(optimizer)` or a checkpoint "
                "restored with no target. Pass `optimizer.opt_state`, or restore into `tx.init`."
            )
        return isinstance(x, kind)

    state = jax.tree.map(boxes.read, state, is_leaf=boxes.is_variable)
    return [node for node in jax.tree.leaves(state, is_leaf=is_found) if isinstance(node, kind)]


def required(state: Any, kind: type, maker: str) -> list[Any]:
    if found := find(state, kind):
        return found
    raise ValueError(f"`state` holds no {kind.__name__}. Pass the state of {maker}.")
