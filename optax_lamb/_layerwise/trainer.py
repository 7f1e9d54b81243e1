"""The public function, and the checks of what it is given."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_lamb._analysis.dependence import Leaves, check_optimizer
from optax_lamb._analysis.programs import is_input
from optax_lamb._base import checks
from optax_lamb._base.arrays import (
    dtype_of,
    is_array,
    is_split_along,
)
from optax_lamb._base.formulas import Scalar
from optax_lamb._base.trees import Params, Tree, refilled
from optax_lamb._format import LayerwiseState
from optax_lamb._layerwise import describing, placement
from optax_lamb._layerwise.batches import MicroBatches, trace_shapes
from optax_lamb._layerwise.initial_state import initial_state
from optax_lamb._layerwise.optimizer import Optimizer
from optax_lamb._layerwise.passes import Passes
from optax_lamb._layerwise.program import Program
from optax_lamb._layerwise.stages import make_plan
from optax_lamb._layerwise.step import Report, Step
from optax_lamb._layerwise.streaming import require_sound_jax
from optax_lamb._layerwise.traffic import Traffic
from optax_lamb._state.entries import describe


def layerwise(
    tx: optax.GradientTransformation,
    loss_fn: Callable[..., Any],
    *,
    has_aux: bool = False,
    micro_batches: int | None = None,
    weight_fn: Callable[[Tree], Any] | None = None,
    max_norm: Scalar | None = None,
    axis_name: Hashable = None,
    offload: bool = False,
) -> "Trainer":
    """Trains a model without ever holding all its gradients. A step gives what this gives:

        loss, grads = jax.value_and_grad(loss_fn)(params, batch, *args)
        updates, state = tx.update(grads, state, params)
        params = optax.apply_updates(params, updates)

    It finds the layers in the traced loss, whether they are scanned or a Python list. The forward
    pass keeps only each layer's input. The backward pass computes one layer again, takes its
    gradient, and steps it in place. Jit the step, and donate `params` and `state`.

    Args:
        tx: The optimizer. It sees a leaf that is stacked for a scan one layer at a time, so LAMB
            gives each layer its own ratio. It is refused if it needs all gradients at once, as a
            global clip and loss scaling do, or if it keeps no masters for 16-bit leaves.
        loss_fn: `loss_fn(params, batch, *args)` gives the loss. The `args` are never trained.
        has_aux: If True, `loss_fn` returns `(loss, aux)`, as for `jax.grad`.
        micro_batches: Cuts each array of the batch on axis 0 into so many micro-batches, which go
            through each layer in turn. The loss is the mean of theirs, and their gradients are
            summed in float32. Micro-batch `i` gets `jax.random.fold_in(key, i)` for each typed key
            that is not cut.
        weight_fn: `weight_fn(micro_batch)` gives its weight in that mean, such as its number of
            real tokens. One with a weight of zero adds nothing, even if its loss is NaN.
        max_norm: Clips the norm of all gradients together to this, or None. That takes a second
            backward pass. Leaves that `tx` freezes do not count.
        axis_name: The axes of `pmap` or `shard_map` (a name or a tuple) along which replicas of the
            model have different batches. They take one step together, as micro-batches do.
        offload: If True, `init` builds the state in the host's memory, and the layers' inputs wait
            there for the backward pass. Any leaf of `params` or `args` may be there too. A step
            leaves every array in the memory where it found it. This is meant for GPUs.

    Returns:
        A `Trainer`, with the methods `init`, `step`, `restore_target` and `describe`.

    Examples:
        >>> def loss_fn(params, batch):
        ...     x, _ = jax.lax.scan(lambda x, weight: (weight * x, None), batch, params["layers"])
        ...     return (params["head"] * x).mean()
        >>> trainer = optax_lamb.layerwise(optax_lamb.momentum_sgd(0.25), loss_fn)
        >>> params = {"layers": jnp.ones(3, jnp.bfloat16), "head": jnp.ones((), jnp.bfloat16)}
        >>> batch = jnp.ones(2)
        >>> step = jax.jit(trainer.step, donate_argnums=(0, 1))
        >>> params, state, report = step(params, trainer.init(params, batch), batch)
        >>> params["layers"], float(report.grad_norm)
        (Array([0.75, 0.75, 0.75], dtype=bfloat16), 2.0)
    """
    if not hasattr(tx, "init"):
        raise TypeError(f"`tx` must be an optimizer; got a {type(tx).__name__}.")
    for name, function in {"loss_fn": loss_fn, "weight_fn": weight_fn or loss_fn}.items():
        if not callable(function):
            raise TypeError(f"`{name}` must be a function; got a {type(function).__name__}.")
    if micro_batches is not None:
        checks.positive_integer("micro_batches", micro_batches)
    max_norm, has_aux = checks.limit("max_norm", max_norm), checks.boolean("has_aux", has_aux)
    if checks.boolean("offload", offload):
        require_sound_jax()
    options = has_aux, micro_batches, weight_fn, max_norm, axis_name, offload
    return Trainer(optax.with_extra_args_support(tx), loss_fn, *options)


@dataclasses.dataclass(frozen=True, eq=False)
class Trainer:
    """What `layerwise` returns. Its methods take the arguments of the loss function."""

    tx: optax.GradientTransformationExtraArgs
    loss_fn: Callable[..., Any]
    has_aux: bool
    micro_batches: int | None
    weight_fn: Callable[[Tree], Any] | None
    max_norm: Scalar | None
    axis_name: Hashable
    offload: bool
    _checked: dict[Hashable, Leaves] = dataclasses.field(
        default_factory=dict, init=False, repr=False
    )

    def __post_init__(self) -> None:
        # `jax.jit` keeps its traces only for as long as the very function object lives.
        object.__setattr__(self, "step", self.step)

    def init(self, params: Tree, batch: Tree, *args: Any) -> LayerwiseState:
        """The optimizer's state. The batch and the further arguments may be shapes alone."""
        return self._jitted_init(params, batch, args)(params)

    def restore_target(self, params: Tree, batch: Tree, *args: Any) -> tuple[Tree, LayerwiseState]:
        """The shapes of `(params, state)`, each with its sharding and its kind of memory.

        Given these, Orbax restores a run straight to where it belongs. Any argument may be shapes
        alone, and nothing is allocated. A leaf of `params` stays where its sharding says.
        """
        params = jax.tree.map(placement.as_target, _checked_params(params))
        init = self._jitted_init(params, batch, args).lower(params)
        shardings = init.compile().output_shardings
        return params, jax.tree.map(placement.as_target, init.out_info, shardings)

    def step(
        self, params: Tree, state: Tree, batch: Tree, *args: Any, **extra_args: object
    ) -> tuple[Tree, LayerwiseState, Report]:
        """The new parameters and state, and a `Report`. The keyword arguments go to `tx.update`.

        A typed key among the parameters comes back advanced, so the next step draws new numbers.
        If the loss is not finite, the step is skipped. With `max_norm`, it is also skipped if any
        gradient is not finite. Without, only the layers with such a gradient keep their values.
        """
        params = _checked_params(params)
        placement.require_true_types(params, *args)
        checks.state(state, LayerwiseState)
        entries = describe(state, params)
        if self.offload:
            placement.require_on_host(entries)
        batches = MicroBatches(params, batch, args, self.micro_batches, self.axis_name)
        program, aux_structure = batches.trace(self.loss_fn, self.has_aux)
        optimizer = self._optimizer(params, program)
        leaves = self._check(optimizer, extra_args)
        _refuse_float16(params, leaves)
        plan = make_plan(program, leaves.needed)
        describing.warn_if_little_is_saved(plan)

        passes = Passes(batches, batches.loss_factors(self.weight_fn))
        options = self.max_norm, self.offload, extra_args
        step = Step(plan, passes, optimizer, leaves, *options, Traffic())
        arrays = {entry.place: entry.value for entry in entries}
        weights, new, report = step.take(dict(enumerate(jax.tree.leaves(params))), arrays)
        aux = report.aux if self.micro_batches else [x[0] for x in report.aux]
        return (
            refilled(params, [weights[leaf] for leaf in sorted(weights)]),
            refilled(state, [new[place] for place in arrays]),
            report._replace(aux=jax.tree.unflatten(aux_structure, aux)),
        )

    def describe(self, params: Tree, batch: Tree, *args: Any) -> str:
        """A table of the stages that a step goes through, and of what each keeps in memory.

        Any argument may be shapes alone.
        """
        program, _, needed = self._from_shapes(params, batch, args)
        return describing.describe(make_plan(program, needed), self.micro_batches or 1)

    def _jitted_init(self, params: Tree, batch: Tree, args: Tree) -> Any:
        placement.require_true_types(params, *args)
        program, optimizer, _ = self._from_shapes(params, batch, args)
        return jax.jit(functools.partial(initial_state, optimizer, program.groups, self.offload))

    def _from_shapes(
        self, params: Tree, batch: Tree, args: Tree
    ) -> tuple[Program, Optimizer, set[int]]:
        """Also gives the leaves whose gradients are needed, and so refuses `tx` early.

        It works outside the step's `pmap` or `shard_map` too.
        """
        params = _checked_params(params)
        arguments, options = (params, batch, args), (self.micro_batches, self.axis_name)
        program = trace_shapes(self.loss_fn, self.has_aux, arguments, *options)
        optimizer, needed = self._optimizer(params, program), set(program.params)
        # If `tx` lacks an extra argument or a named axis here, the check waits for the step.
        with contextlib.suppress(TypeError, KeyError, NameError):
            needed = self._check(optimizer, {}).needed
        return program, optimizer, needed

    def _check(self, optimizer: Optimizer, extra_args: Mapping[str, object]) -> Leaves:
        """It traces `tx` three times, so `init` and `step` share one result where they can."""
        stacked = optimizer.masked({leaf: optimizer.shapes[leaf] for leaf in optimizer.axes})
        shapes = optimizer.masked(optimizer.shapes)
        key = jax.tree.structure(shapes), *optimizer.shapes.values(), frozenset(optimizer.axes)
        checked = {} if extra_args else self._checked
        if key not in checked:
            places = optimizer.common_places
            checked[key] = check_optimizer(self.tx, shapes, stacked, places, extra_args)
        return checked[key]

    def _optimizer(self, params: Tree, program: Program) -> Optimizer:
        leaves = list(Params(params, allow_quantized=True).leaves.items())
        for index, axis in program.axes.items():
            name, leaf = leaves[index]
            if is_split_along(leaf, axis):
                raise ValueError(
                    f"Leaf '{name}' is split between devices along its layers, so each step would "
                    "gather all of them. Split it along another axis."
                )
        return Optimizer(self.tx, params, program.axes)


def _checked_params(params: Tree) -> Tree:
    for name, leaf in Params(params, allow_quantized=True).leaves.items():
        if not is_array(leaf):
            raise TypeError(f"Leaf '{name}' of `params` is no array. Filter it out of the model.")
    return jax.tree.map(lambda x: x if is_input(x) else jnp.asarray(x), params)


def _refuse_float16(params: Tree, leaves: Leaves) -> None:
    """Only the step refuses it, so that a saved run can still be opened and converted."""
    for index, (name, leaf) in enumerate(Params(params, allow_quantized=True).leaves.items()):
        if index in leaves.trained and dtype_of(leaf) == jnp.float16:
            raise ValueError(
                f"Leaf '{name}' is float16, whose small gradients underflow, and `layerwise` has "
                "no loss scaling. Train it in bfloat16. `convert_state` carries a run over, with "
                "`param_dtype=jnp.bfloat16`."
            )
