"""The description of a state: an entry for each of its arrays, however they are nested.

A *sub-state* is one transform's own state, such as an `optax.ScaleByAdamState`. Wrappers put
sub-states inside others, and `optax.chain` and `optax.partition` put them in tuples and
dictionaries. An array's *role* says what it is for, and so what a conversion may do with it. One
that is not known here is `LEARNED`, so it is never dropped or reset without a word.
"""

import dataclasses
import enum
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
import optax

from optax_lamb._base.arrays import dtype_of, is_array
from optax_lamb._base.trees import Path, Tree, is_absent, is_variable, name_of, unboxed, with_paths
from optax_lamb._format import LayerwiseState, LossScaleState, MasterWeightsState, TrustRatioState
from optax_lamb._state import optax_names
from optax_lamb._storage.buffers import BufferCodec
from optax_lamb._storage.masters import MasterCodec
from optax_lamb._storage.registry import MOMENTS, buffer_codec_of, buffer_fields, master_codec_of


class Role(enum.Enum):
    COUNT = enum.auto()  # The number of steps that the run has taken.
    SEED = enum.auto()  # A count that only seeds noise, and so need not agree with the others.
    RESIDUAL = enum.auto()  # With its parameter, it makes the master.
    COPY = enum.auto()  # It starts as the weights, and moves with them when they are replaced.
    SETTING = enum.auto()  # An option that is kept in the state.
    LOG = enum.auto()  # No step depends on it.
    LEARNED = enum.auto()  # A moment, or anything else that later steps depend on.


INJECTED = (optax.InjectHyperparamsState, optax.InjectStatefulHyperparamsState)
INNER_FIELDS = optax_names.INNER_FIELDS | set(LayerwiseState._fields)
_OPTAX_FIELDS = {
    **dict.fromkeys(optax_names.COUNT_FIELDS, Role.COUNT),
    **dict.fromkeys(optax_names.COPY_FIELDS, Role.COPY),
    **dict.fromkeys(optax_names.LOG_FIELDS, Role.LOG),
    **dict.fromkeys(optax_names.SETTING_FIELDS, Role.SETTING),
}


def role_of(kind: type | None, field: str) -> Role:
    """The role of the arrays in this field of a sub-state of this class."""
    if kind is MasterWeightsState:
        return Role.RESIDUAL if field == "residual" else Role.SEED
    if kind is TrustRatioState:
        return Role.LOG
    role = Role.COUNT if field == "count" else Role.LEARNED
    if is_optax(kind):
        role = _OPTAX_FIELDS.get(field, role)
    return Role.LEARNED if role is Role.COUNT and can_join_late(kind) else role


def can_join_late(kind: type | None) -> bool:
    """Whether a sub-state of this class is right to start from `init` in the middle of a run."""
    return kind is LossScaleState or optax_name(kind) in optax_names.LATECOMERS


def is_schedule(kind: type | None) -> bool:
    return optax_name(kind) in optax_names.SCHEDULES


def is_optax(kind: type | None) -> bool:
    return kind is not None and kind.__module__.startswith("optax.")


def optax_name(kind: type | None) -> str | None:
    return kind.__name__ if kind and is_optax(kind) else None


WRONG_PARAMS = "Pass the parameters that this state was made for."
_Substate = TypeVar("_Substate")


class Entry(NamedTuple):
    """One array of a state: where it is, and what it means."""

    value: Any = None  # The array, or only its shape and dtype.
    kind: type | None = None  # The class of its sub-state. None if it lies in none.
    field: str = ""
    path: Path = ()  # Within the field. For a buffer or a residual, that is its parameter's path.
    groups: Path = ()  # The names in its sub-state's path, such as `optax.partition`'s labels.
    substate: Path = ()  # The path of its sub-state, or its own if it lies in none.
    role: Role = Role.LEARNED
    codec: MasterCodec | BufferCodec | None = None  # None if the array is just what it seems.

    @property
    def name(self) -> tuple[type | None, str, Path]:
        """What identifies it in another nesting of the same sub-states."""
        return self.kind, self.field, self.path

    @property
    def place(self) -> Path:
        """Its full path within the state."""
        return (*self.substate, self.field, *self.path) if self.field else self.substate

    @property
    def optax_field(self) -> tuple[str | None, str]:
        """Its class and field, as `optax_names` spells them."""
        return optax_name(self.kind), self.field

    @property
    def holds_both_moments(self) -> bool:
        return isinstance(self.codec, BufferCodec) and self.codec.state_class is not None

    def __str__(self) -> str:
        owner = f"{self.kind.__name__}." if self.kind else ""
        text = f"`{owner}{self.field}`" if self.field else "an array"
        text += f" of leaf '{name_of(self.path)}'" if self.path else ""
        return text + (f" in '{name_of(self.groups)}'" if self.groups else "")


def describe(state: Tree, params: Tree) -> list[Entry]:
    """An entry for every leaf of `state`, in order."""
    # A field that mirrors the parameters may hold named tuples of theirs, which are no sub-states.
    classes_of_params = set(_node_classes(jax.tree.structure(params)))
    written_by_codecs = {(x.kind, x.name): x for x in buffer_fields()}

    def is_substate(x: object) -> bool:
        is_named_tuple = isinstance(x, tuple) and hasattr(x, "_fields")
        is_record = is_named_tuple or (dataclasses.is_dataclass(x) and is_optax(type(x)))
        return is_record and type(x) not in classes_of_params

    def walk(node: Tree, at: Entry) -> Iterator[Entry]:
        """The entries below `node`, which is the content of the field that `at` describes."""
        for path, x in with_paths(node, is_substate):
            place = at.place + path
            if is_substate(x):
                groups = at.groups + tuple(key for key in path if not key.isdigit())
                for field, child in _fields(x):
                    if field in INNER_FIELDS:
                        below = Entry(groups=groups, substate=(*place, field))
                    else:
                        role = role_of(type(x), field)
                        below = Entry(None, type(x), field, (), groups, place, role)
                    yield from walk(child, below)
            elif not is_absent(x):
                yield at._replace(value=x, path=path, substate=at.substate if at.kind else place)

    def with_codec(entry: Entry) -> Entry:
        if entry.role is Role.RESIDUAL:
            return entry._replace(codec=master_codec_of(dtype_of(entry.value)))
        if entry.kind and (field := written_by_codecs.get((entry.kind, entry.field))):
            return entry._replace(codec=buffer_codec_of(field, dtype_of(entry.value)))
        return entry

    return [with_codec(entry) for entry in walk(state, Entry())]


def describe_moments_apart(state: Tree, params: Tree) -> list[Entry]:
    """As `describe`, but as if Adam's moments were always in an `optax.ScaleByAdamState`.

    An array that holds both appears twice in a row: as `mu`, and as `nu`.
    """
    own_classes = {x.kind for x in buffer_fields() if x.holds_both_moments}
    found = []
    for entry in describe(state, params):
        if entry.kind in own_classes:
            entry = entry._replace(kind=optax.ScaleByAdamState)
        fields = MOMENTS if entry.holds_both_moments else [entry.field]
        found += [entry._replace(field=field) for field in fields]
    return found


def describe_by_field(state: Tree, params: Tree) -> list[Entry]:
    """As `describe`, but it also finds fields in a state that is a dictionary or a user's class.

    There, a field is the key under which an array has a parameter's path and shape.
    """
    shapes = {path: np.shape(x) for path, x in with_paths(params) if is_array(x)}

    def with_field(entry: Entry) -> Entry:
        for depth in range(1, len(entry.path) + 1):
            if shapes.get(path := entry.path[depth:]) == np.shape(entry.value):
                substate = entry.substate[: len(entry.substate) - len(path) - 1]
                return entry._replace(field=entry.path[depth - 1], path=path, substate=substate)
        return entry

    return [x if x.kind else with_field(x) for x in describe(state, params)]


def find_substates(state: Tree, kind: type[_Substate] | tuple[type, ...]) -> list[_Substate]:
    """The outermost sub-states of this class, with arrays in place of any NNX variables."""

    def is_found(x: object) -> bool:
        if isinstance(x, Mapping) and "rounding_step" in x:
            raise TypeError(
                "`state` has lost its classes, as in `nnx.state(optimizer)` or a checkpoint "
                "restored with no target. Pass `optimizer.opt_state`, or restore into `tx.init`."
            )
        return isinstance(x, kind)

    state = jax.tree.map(unboxed, state, is_leaf=is_variable)
    return [node for node in jax.tree.leaves(state, is_leaf=is_found) if is_found(node)]


def require_substates(state: Tree, kind: type[_Substate], made_by: str) -> list[_Substate]:
    if found := find_substates(state, kind):
        return found
    raise ValueError(f"`state` holds no {kind.__name__}. Pass the state of {made_by}.")


def _fields(substate: Tree) -> list[tuple[str, Tree]]:
    children = jax.tree.leaves_with_path(substate, is_leaf=lambda x: x is not substate)
    return [(jax.tree_util.keystr(path, simple=True), x) for path, x in children]


def _node_classes(treedef: jax.tree_util.PyTreeDef) -> Iterator[type]:
    if node := treedef.node_data():
        yield node[0]
    for child in treedef.children():
        yield from _node_classes(child)
