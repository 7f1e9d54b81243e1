"""Finding the parts of any nesting of Optax states."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax

from optax_lamb._tree import Tree, boxes
from optax_lamb._tree.paths import Path, is_absent, name_of, with_paths

REMEDY = "Pass the parameters that this state was made for."
# The fields in which a wrapper keeps another optimizer's state.
_INNER = {"inner_state", "inner_opt_state", "base_optimizer_state", "fast_state", "opt_state"}


class Slot(NamedTuple):
    """What an array of a state is, whatever wraps it."""

    kind: Any  # The class of the part that holds it, such as `optax.ScaleByAdamState`, or None.
    field: str
    path: Path  # Within the field. For a buffer, that of its parameter.
    groups: Path  # The names on the way to it, such as the labels of `optax.partition`.
    part: Path = ()  # The whole way to that part. An array outside any is a part of its own.

    @property
    def name(self) -> tuple[Any, str, Path]:
        """What it is known by in another nesting."""
        return self.kind, self.field, self.path

    @property
    def place(self) -> Path:
        return (*self.part, self.field, *self.path) if self.kind else self.part

    def __str__(self) -> str:
        text = f"`{self.kind.__name__}.{self.field}`" if self.kind else "an array"
        text += f" of leaf '{name_of(self.path)}'" if self.path else ""
        return text + (f" in '{name_of(self.groups)}'" if self.groups else "")


def slots(state: Any, params: Tree) -> list[tuple[Slot, Any]]:
    """Every leaf of `state`, in order."""
    of_params = set(_node_types(jax.tree.structure(params)))

    def is_part(x: Any) -> bool:
        is_named_tuple = isinstance(x, tuple) and hasattr(x, "_fields")
        is_record = is_named_tuple or (dataclasses.is_dataclass(x) and is_optax(type(x)))
        return is_record and type(x) not in of_params

    def walk(node: Any, at: Slot) -> Iterator[tuple[Slot, Any]]:
        for path, x in with_paths(node, is_part):
            place = at.place + path
            if is_part(x):
                groups = at.groups + tuple(key for key in path if not key.isdigit())
                for field, child in _fields(x):
                    own = Slot(type(x), field, (), groups, place)
                    inner = Slot(None, "", (), groups, own.place)
                    yield from walk(child, inner if field in _INNER else own)
            elif not is_absent(x):
                yield at._replace(path=path, part=at.part if at.kind else place), x

    return list(walk(state, Slot(None, "", (), ())))


def is_optax(kind: type | None) -> bool:
    return kind is not None and kind.__module__.startswith("optax.")


def _fields(part: Any) -> list[tuple[str, Any]]:
    children = jax.tree.leaves_with_path(part, is_leaf=lambda x: x is not part)
    return [(jax.tree_util.keystr(path, simple=True), x) for path, x in children]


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
