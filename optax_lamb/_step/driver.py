"""The `init` and `update` that all of our optimizers share.

A *manager* owns one sub-state: `MasterManager` the residuals, `BufferManager` the moments or the
trace, and `RatioManager` the log of trust ratios. It makes that sub-state, checks and reads it
before a step, and writes it afterwards. `drive` calls the managers, and takes the step in between.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from optax_lamb._analysis import refusals
from optax_lamb._analysis.contents import FROM_MASTER
from optax_lamb._base import checks, leaf_options
from optax_lamb._base.arrays import dtype_of, is_16bit, on_device, sharded_like
from optax_lamb._base.leaf_options import Layout, PerLeaf
from optax_lamb._base.randomness import Key, NoiseSource, position_bits, salt, step_seed
from optax_lamb._base.trees import Params, Tree, is_absent, with_paths
from optax_lamb._base.xla_hints import widen_exactly, zeros_like
from optax_lamb._format import MasterWeightsState, TrustRatioState, leaf_ids
from optax_lamb._state.options import MasterOptions, SgdOptions, announce
from optax_lamb._step.rule import Leaf, Rule, Stages
from optax_lamb._step.schedules import TreeResult, run
from optax_lamb._step.skipping import Skip
from optax_lamb._storage import registry
from optax_lamb._storage.buffers import BufferCodec
from optax_lamb._storage.masters import NO_STEP, MasterCodec


class MasterManager:
    """Owns a `MasterWeightsState`, which holds the rest of the optimizer's state inside it."""

    def __init__(
        self,
        storage: str | None,
        update_dtype: DTypeLike | None,
        key: Key,
        dithers: bool,
        argument: str = "master_weights",
        has_learning_rate: bool = True,
    ) -> None:
        dtype = checks.dtype("update_dtype", update_dtype)
        self._key, dithers = checks.key(key), checks.boolean("dither", dithers)
        self.codec = registry.master_codec_for(argument, storage)(dtype, dithers)
        dtype_name = None if dtype is None else dtype.name
        self.options = MasterOptions(argument, storage, dtype_name, dithers)
        self._has_learning_rate = has_learning_rate

    def first_residuals(self, tree: Params) -> dict[str, Array]:
        if (dtype := self.codec.residual_dtype) is None:
            return {}
        if not (self.codec.dithers and self.codec.dithers_at_start):
            return {name: zeros_like(x, dtype) for name, x in tree.floats_16bit.items()}
        params = tree.floats_16bit
        shapes = {name for name, x in params.items() if isinstance(x, jax.ShapeDtypeStruct)}
        params |= {name: jnp.zeros_like(params[name]) for name in shapes}
        return {name: _dithered_start(self.codec, on_device(x)) for name, x in params.items()}

    def init(
        self, tree: Params, inner_state: Tree, residuals: dict[str, Array] | None = None
    ) -> MasterWeightsState:
        """A caller that has needed the `first_residuals` already passes them in."""
        self._require_learning_rate(tree)
        refusals.refuse_hidden_leaves(tree, self.options)
        residuals = self.first_residuals(tree) if residuals is None else residuals
        state = MasterWeightsState(tree.new_field(residuals), jnp.zeros((), jnp.int32), inner_state)
        announce(state.rounding_step, self.options)
        return state

    def read(self, tree: Params, state: Tree) -> tuple[dict[str, Array], Array | None]:
        """The residuals and this step's seed, if it needs one. Raises if the step would be lost."""
        checks.state(state, MasterWeightsState)
        self._require_learning_rate(tree)
        refusals.refuse_lost_steps(tree, self.options)
        _refuse_widened_leaves(tree, state.residual)
        describe = functools.partial(registry.describe_residual, argument=self.options.argument)
        residuals = tree.read_field(state.residual, "residual", self._residual_dtype, describe)
        seed = step_seed(self._key, state.rounding_step) if self.codec.is_random else None
        return residuals, seed

    def write(self, tree: Params, state: Tree, results: TreeResult, inner_state: Tree) -> Tree:
        residuals = {name: x.residual for name, x in results.leaves.items()}
        field = tree.write_field(state.residual, residuals)
        return MasterWeightsState(field, optax.safe_increment(state.rounding_step), inner_state)

    def _require_learning_rate(self, tree: Params) -> None:
        if not self._has_learning_rate and (name := next(iter(tree.floats_16bit), None)):
            raise ValueError(
                "With `learning_rate=None`, a later transform scales the steps, and those of leaf "
                f"'{name}' would never reach its master. {refusals.wrap_the_chain([self.options])}"
            )

    def _residual_dtype(self, param: Array) -> np.dtype | None:
        return self.codec.residual_dtype if is_16bit(param) else None


def _refuse_widened_leaves(tree: Params, residuals: Tree) -> None:
    """Only a 16-bit leaf gets a residual, so any other that has one has changed."""
    kept = {path for path, x in with_paths(residuals) if not is_absent(x)}
    for name, param in tree.floats.items():
        if tree.paths[name] in kept and not is_16bit(param):
            raise ValueError(
                f"Leaf '{name}' is {dtype_of(param)}, but its dtype had 16 bits when the state was "
                "made. To load float32 weights into a 16-bit model, use `set_master_params`. To "
                "train them in float32, call `init` on them, or `convert_state` with `param_dtype`."
            )


@functools.partial(jax.jit, static_argnums=0)
def _dithered_start(codec: MasterCodec, param: Array) -> Array:
    # The zeros give the noise, and so the residual, the sharding of the parameter.
    noise = zeros_like(param, jnp.dtype(jnp.uint32)) + position_bits(param.shape)
    return codec.start(widen_exactly(param), noise, param.dtype)


@dataclasses.dataclass(frozen=True)
class BufferManager:
    """Owns a named tuple of a `count` and then some fields that are shaped like the parameters."""

    state_class: Any
    codec: BufferCodec
    key: Key
    check_leaf: Callable[[str, Array], None] | None = None  # Raises for one that it cannot serve.
    options: SgdOptions | None = None  # For `init` to announce.

    def init(self, tree: Params) -> Tree:
        self._check_leaves(tree)
        fields = (
            tree.new_field({name: zeros_like(x, dtype_for(x)) for name, x in tree.floats.items()})
            for dtype_for in self._dtypes_by_field().values()
        )
        count = jnp.zeros((), jnp.int32)
        if self.options:
            announce(count, self.options)
        return self.state_class(count, *fields)

    def read(
        self, tree: Params, state: Tree
    ) -> tuple[dict[str, dict[str, Array]], NoiseSource | None]:
        """The buffers by field and then by leaf, and this step's noise source, if it needs any."""
        checks.state(state, self.state_class)
        self._check_leaves(tree)
        fields = {
            field: tree.read_field(getattr(state, field), field, dtype_for)
            for field, dtype_for in self._dtypes_by_field().items()
        }
        if not self.codec.is_random:
            return fields, None
        return fields, NoiseSource.for_step(self.key, state.count, self.codec.steps_per_seed)

    def write(self, tree: Params, state: Tree, results: TreeResult) -> Tree:
        fields = (
            tree.write_field(old, {name: x.buffers[i] for name, x in results.leaves.items()})
            for i, old in enumerate(state[1:])
        )
        return self.state_class(optax.safe_increment(state.count), *fields)

    def _check_leaves(self, tree: Params) -> None:
        if self.check_leaf:
            for name, param in tree.floats.items():
                self.check_leaf(name, param)

    def _dtypes_by_field(self) -> dict[str, Callable[[Array], np.dtype]]:
        """For each field but `count`, a function from a parameter to its dtype in that field."""

        def dtype_for(index: int, param: Array) -> np.dtype:
            return self.codec.for_param(param).dtype_for(param, index)

        fields = enumerate(self.state_class._fields[1:])
        return {field: functools.partial(dtype_for, index) for index, field in fields}


class RatioManager(NamedTuple):
    """Owns a `TrustRatioState`."""

    layer_axes: PerLeaf
    axis_name: PerLeaf
    mask: PerLeaf  # False where the ratio is 1.
    mask_argument: str = "mask"  # The name that the user knows `mask` by.
    always_adapt: bool = True  # False gives a ratio only to the leaves that decay.

    def init(self, tree: Params) -> TrustRatioState:
        leaf_options.mask(tree, self.mask, self.mask_argument)  # To refuse a bad mask early.
        shapes = _layer_shapes(leaf_options.layouts(tree, self.layer_axes, ()))
        layer_ratios: Tree = {name: jnp.ones(shape, jnp.float32) for name, shape in shapes.items()}
        if self.layer_axes is not None and not tree.leaves:
            # `optax.tree.map_params` calls `init` on a tree with no leaves, and needs the result to
            # be a prefix of the real state. A single array is a prefix of any dictionary.
            layer_ratios = jnp.ones((), jnp.float32)
        ids = jnp.asarray(leaf_ids(_entry_names(tree)))
        return TrustRatioState(jnp.ones(len(ids), jnp.float32), ids, layer_ratios)

    def read(self, tree: Params, state: Tree, decaying: Collection[str]) -> dict[str, Layout]:
        """Checks the state, and returns the layouts of the leaves that get a ratio."""
        checks.state(state, TrustRatioState)
        layouts = leaf_options.layouts(tree, self.layer_axes, self.axis_name)
        kept = {name: x.shape for name, x in state.layer_ratios.items()} if tree.leaves else {}
        if kept != _layer_shapes(layouts) or len(state.ratios) - 1 != len(layouts):
            raise ValueError(
                f"The state logs {len(state.ratios) - 1} leaves with layers {kept}, but there are "
                f"{len(layouts)} with layers {_layer_shapes(layouts)}. Call `init` on these "
                "parameters, with the same `layer_axes`."
            )
        mask = leaf_options.mask(tree, self.mask, self.mask_argument)
        return {
            k: x for k, x in layouts.items() if mask[k] and (self.always_adapt or k in decaying)
        }

    def write(self, tree: Params, state: Tree, results: TreeResult) -> TrustRatioState:
        """Logs this step's ratios. A leaf that stepped with none logs 1, and others keep theirs."""
        ratios, layer_ratios = _flat_log(tree, state, results), _layer_log(state, results)
        return TrustRatioState(ratios, state.leaf_ids, layer_ratios)


def _flat_log(tree: Params, state: TrustRatioState, results: TreeResult) -> Array:
    """The new `ratios`, picked by a single gather from a pool of the old ones and the groups'."""
    names, pool = _entry_names(tree), [state.ratios]
    place_in_pool = {name: place for place, name in enumerate(names)}
    place_in_pool |= dict.fromkeys(results.leaves, 0)  # The constant 1.
    for group, ratios in results.measures.items():
        if ratios.ndim == 1:
            start = sum(map(len, pool))
            place_in_pool |= {name: place for place, name in enumerate(group, start)}
            pool.append(ratios.astype(jnp.float32))
    return jnp.concatenate(pool)[np.array([place_in_pool[name] for name in names])]


def _layer_log(state: TrustRatioState, results: TreeResult) -> Tree:
    """The new `layer_ratios`."""
    log = jax.tree.map(lambda x: x, state.layer_ratios)  # A copy, whatever its container is.
    for name in results.leaves:
        if name in log:
            log[name] = jnp.ones_like(log[name])
    for group, ratios in results.measures.items():
        if ratios.ndim > 1:
            for name, ratio in zip(group, ratios.astype(jnp.float32), strict=True):
                log[name] = sharded_like(ratio, log[name])
    return log


def _entry_names(tree: Params) -> list[str]:
    """The name of each entry of `ratios`. The constant 1 has the empty name."""
    return ["", *sorted(tree.floats)]


def _layer_shapes(layouts: dict[str, Layout]) -> dict[str, tuple[int, ...]]:
    """The shape of the ratios of each leaf that has layers."""
    return {k: tuple(x.shape[a] for a in x.layer_axes) for k, x in layouts.items() if x.layer_axes}


def drive(
    rule_at: Callable[[Array], Rule],
    buffers: BufferManager,
    masters: MasterManager | None = None,
    ratios: RatioManager | None = None,
    decay_mask: PerLeaf = None,
    codec_without_masters: MasterCodec | None = None,
) -> optax.GradientTransformationExtraArgs:
    """The optimizer that, after `count` steps, takes the next one by the rule `rule_at(count)`.

    Its state is that of `buffers`, paired with that of any `ratios`, inside that of any `masters`.
    Without masters, its updates stay in full precision, unless a codec is given to round them.
    """
    codec = masters.codec if masters else codec_without_masters

    def init(params: Tree) -> Tree:
        tree = Params(params)
        leaf_options.mask(tree, decay_mask, "mask")  # To refuse a bad mask early.
        state = (buffers.init(tree), ratios.init(tree)) if ratios else buffers.init(tree)
        return masters.init(tree, state) if masters else state

    def update(updates: Tree, state: Tree, params: Tree = None, **_: object) -> tuple[Tree, Tree]:
        tree, skip = required_params(params, updates), Skip.offered_to(state)
        grads = tree.gradients(updates)

        residuals, seed = masters.read(tree, state) if masters else ({}, None)
        inner = state.inner_state if masters else state
        buffer_state, ratio_state = checks.state(inner, tuple) if ratios else (inner, None)
        fields, noise_source = buffers.read(tree, buffer_state)
        rule = rule_at(buffer_state.count)
        mask = leaf_options.mask(tree, decay_mask, "mask")
        decaying = {name for name in mask if mask[name] and rule.weight_decay is not None}
        layouts = ratios.read(tree, ratio_state, decaying) if ratios else {}

        stages = Stages(rule, codec, seed, buffers.codec, noise_source)
        results = step_leaves(stages, tree, grads, skip, residuals, fields, decaying, layouts)

        inner = buffers.write(tree, buffer_state, results)
        if ratios:
            inner = inner, ratios.write(tree, ratio_state, results)
        state = masters.write(tree, state, results, inner) if masters else inner
        return updates_tree(tree, results, updates, codec), state

    return optax.GradientTransformationExtraArgs(init, update)


def required_params(params: Tree, grads: Tree) -> Params:
    """Optax lets a caller leave `params` out of `update`, but a step needs them."""
    if params is None and jax.tree.leaves(grads):
        raise ValueError("`params` is missing. Call `update(grads, state, params)`.")
    return Params(params)


def step_leaves(
    stages: Stages,
    tree: Params,
    grads: Mapping[str, Array],
    skip: Skip,
    residuals: Mapping[str, Array] = {},
    buffer_fields: Mapping[str, Mapping[str, Array]] = {},
    decaying: Collection[str] = (),
    layouts: Mapping[str, Layout] = {},
) -> TreeResult:
    """Steps each leaf that has a gradient. Those that have a layout get a trust ratio."""
    codec, leaves = stages.master_codec, {}
    noisy_fields = buffer_fields if stages.buffer_noise else ()
    for name, grad in grads.items():
        param = tree.floats[name]
        update_dtype = codec.update_dtype if codec and is_16bit(param) else None
        if update_dtype not in (None, jnp.float32, dtype_of(param)):
            raise ValueError(
                f"`update_dtype` is {update_dtype}, but leaf '{name}' is {dtype_of(param)}. "
                "Use None or float32."
            )
        leaves[name] = Leaf(
            param,
            grad,
            residuals.get(name),
            tuple(field[name] for field in buffer_fields.values()),
            master_salt=None if stages.master_seed is None else salt(name, "param"),
            buffer_salts=tuple(salt(name, field) for field in noisy_fields),
            decays=name in decaying,
            layout=layouts.get(name),
        )
    results = run(stages.replace(skip=skip.flag), leaves)
    for name, leaf in leaves.items():
        new = results.leaves[name]
        skip.report_handled((leaf.residual, leaf.buffers), (new.residual, new.buffers))
        if codec and is_16bit(leaf.value):
            if codec.option:  # It keeps a master, or rounds without bias.
                new = new._replace(update=checkpoint_name(new.update, FROM_MASTER))
                results.leaves[name] = new
            skip.report_handled(NO_STEP, new.update)
    return results


def updates_tree(tree: Params, results: TreeResult, grads: Tree, codec: MasterCodec | None) -> Tree:
    """What `update` returns.

    With a master codec these are final updates, so every leaf must have one. Without, another
    transform follows, and a leaf that took no step gets None.
    """
    updates = {name: x.update for name, x in results.leaves.items()}
    if codec is None:
        return tree.unflatten(updates)
    return tree.complete_updates(updates, grads, codec.update_dtype)
