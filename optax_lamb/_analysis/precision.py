"""Judging from its traced step whether an optimizer loses the steps of 16-bit leaves."""

from collections.abc import Iterable

import jax
import numpy as np
import optax

from optax_lamb._analysis import contents
from optax_lamb._analysis.contents import Content
from optax_lamb._analysis.programs import TracedUpdate, dependence
from optax_lamb._analysis.refusals import wrap_the_chain
from optax_lamb._analysis.sums import leaves_whose_decay_is_lost
from optax_lamb._base.arrays import dtype_of, is_16bit, wide_dtype
from optax_lamb._base.trees import Params, Path, Tree, name_of
from optax_lamb._state import optax_names
from optax_lamb._state.entries import Entry, Role, describe, optax_name
from optax_lamb._state.options import Options, listening


def check_precision(tx: optax.GradientTransformation, params: Tree, **extra_args: object) -> None:
    """Raises a `ValueError` if the optimizer `tx` would lose steps of 16-bit leaves.

    It traces one step and runs nothing, so it judges leaves of any size, and every step of a
    schedule. The update of each 16-bit leaf must come unchanged from one of this library's masters,
    or be zero. Weight decay must not be added to a gradient in 16 bits, and an average or a sum in
    the state must not have taken on the 16 bits of the parameters.

    Args:
        tx: The whole optimizer, with every wrapper.
        params: The parameters or their shapes. Their values are never read.
        extra_args: Given to `update`, such as `value=1.0` for `reduce_on_plateau`.

    Examples:
        >>> params = {"w": jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16)}
        >>> optax_lamb.check_precision(optax.lamb(1e-3), params)  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        ValueError: Leaf 'w' loses steps in bfloat16...
    """
    if not hasattr(tx, "init"):
        raise TypeError(f"`tx` must be an optimizer; got a {type(tx).__name__}. Pass `tx, params`.")
    tree = Params(params, allow_quantized=True)
    arrays = tree.floats | tree.quantized
    shapes = {k: jax.ShapeDtypeStruct(np.shape(x), dtype_of(x)) for k, x in arrays.items()}
    params = tree.unflatten(shapes)
    state, options = state_and_options(tx, params)
    entries = describe(state, params)
    with_state = {entry.path for entry in entries if entry.path}
    tree.refuse_quantized(name for name in tree.quantized if tree.paths[name] in with_state)
    if not any(is_16bit(x) and x.size for x in shapes.values()):
        return

    grads = params.fast if isinstance(params, optax.LookaheadParams) else params
    update = optax.with_extra_args_support(tx).update
    try:
        traced = TracedUpdate(update, grads, state, params, extra_args)
    except NameError as error:
        error.add_note(
            "If a transform of yours uses a named axis, bind it for the check: `jax.vmap(lambda: "
            "check_precision(tx, params), axis_name=..., axis_size=1)()`."
        )
        raise
    require_masters(traced, contents.of_updates(traced, Content.UNRELATED), entries, options)
    if lost := leaves_whose_decay_is_lost(traced):
        raise ValueError(
            f"Leaf '{name_of(min(lost))}' loses steps in 16 bits: its weight decay is added to its "
            f"gradient before a master can keep it. {wrap_the_chain(options)}"
        )
    wide = tree.unflatten({k: x.update(dtype=wide_dtype(x.dtype)) for k, x in shapes.items()})
    _check_state(traced, entries, describe(jax.eval_shape(tx.init, wide), wide), options)


def state_and_options(tx: optax.GradientTransformation, params: Tree) -> tuple[Tree, list[Options]]:
    """The shapes of the state, and the options that our optimizers within `tx` were given."""
    with listening() as heard:
        state = jax.eval_shape(lambda params: tx.init(params), params)  # Never a cached trace.
    return state, [options for _, options in heard]


def require_masters(
    traced: TracedUpdate,
    updates: dict[Path, Content],
    state: list[Entry],
    options: Iterable[Options],
) -> None:
    """Raises unless the update of each 16-bit leaf comes unchanged from a master, or is zero."""
    # `sam` moves the weights away for a few steps, and adds the way back to the master's update.
    perturbed = {x.path for x in state if x.optax_field == optax_names.SAM_WAY_BACK}
    not_from_master = Content.UNRELATED | Content.WEIGHT | contents.ALTERED

    def keeps_steps(path: tuple[str, ...]) -> bool:
        content = updates.get(path, Content.ZERO)
        if path in perturbed and content & Content.SHIFTED:
            return not content & Content.CHANGED
        has_updates = Content.UPDATE in content or content is Content.ZERO
        return has_updates and not content & not_from_master

    leaves_16bit = [
        x for x in traced.inputs if x.tree == "params" and is_16bit(x.value) and x.value.size
    ]
    if losing := [x for x in leaves_16bit if not keeps_steps(x.path)]:
        first, more = losing[0], f" In all, {len(losing)} leaves do." if len(losing) > 1 else ""
        fault = "does not come from a master"
        if updates[first.path] & contents.ALTERED:
            fault = "is changed after its master, or scaled in float16 before it"
        raise ValueError(
            f"Leaf '{name_of(first.path)}' loses steps in {first.value.dtype}: its update {fault}."
            f"{more} {wrap_the_chain(options)}\n\nAny storage but None will do. This check knows "
            "only the masters of optax_lamb, outside any loop of JAX's. It cannot see whether "
            "another library keeps the small steps in its own way, such as Kahan summation."
        )


def _check_state(
    traced: TracedUpdate, state: list[Entry], float32_state: list[Entry], options: list[Options]
) -> None:
    """Raises for a residual that is dropped, and for a 16-bit average or copy of the weights.

    An average that has 16 bits for float32 parameters too has them by the user's choice.
    """
    chosen = {entry.place for entry in float32_state if is_16bit(entry.value)}
    results = zip(traced.results, dependence(traced.program)[0], strict=True)
    sources_of = {slot.path: sources for slot, sources in results if slot.tree == "state"}
    inputs = {id(x.value): (i, x.path) for i, x in enumerate(traced.inputs) if x.tree == "state"}
    for entry in state:
        index, path = inputs[id(entry.value)]
        sources = sources_of.get(path, frozenset())  # Those of the array's next value.
        if entry.role is Role.RESIDUAL and sources <= {index}:
            raise ValueError(
                f"No step reaches the state's {entry}, so that leaf loses steps. A wrapper must "
                "return the new state of the optimizer inside it."
            )
        # `sam` only remembers the 16-bit parameters in order to return to them.
        is_exempt = entry.role is Role.RESIDUAL or optax_name(entry.kind) == optax_names.SAM
        if is_exempt or not is_16bit(entry.value):
            continue
        if entry.place in chosen and entry.role is Role.COPY:
            raise ValueError(
                f"The state's {entry} is a copy of the weights in {entry.value.dtype}, and "
                "loses steps. Leave out the option that sets its dtype, such as `state_dtype`, "
                "and put the whole optimizer inside `with_master_weights`."
            )
        if entry.place not in chosen and index in sources:
            raise ValueError(
                f"The state's {entry} has 16 bits, and loses steps. {wrap_the_chain(options)}"
            )
