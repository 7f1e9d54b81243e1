"""How far bf16 runs of the BERT example end from an fp32 `optax.lamb` run.

It takes the example's flags. All runs start from the same float32 weights, and see the same
batches.
"""

import argparse
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from tqdm import trange

import optax_lamb
import train_bert
from benchmarks import workloads
from support import bert, common
from support.masked_text import MaskedText


def unstacked_lamb(*args: Any, **options: Any) -> optax.GradientTransformation:
    """`optax.lamb` has no layer axes, so it is given each layer of a stack as its own leaf."""
    tx = optax.lamb(*args, **options)

    def unstack(tree: Any) -> Any:
        return tree | {"layers": jax.tree.map(list, tree["layers"])}

    def update(grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
        grads = optax.tree.cast_like(grads, params)
        updates, state = tx.update(unstack(grads), state, unstack(params))
        layers = jax.tree.map(lambda _, x: jnp.stack(x), params["layers"], updates["layers"])
        return updates | {"layers": layers}, state

    return optax.GradientTransformation(lambda params: tx.init(unstack(params)), update)


def ours(**options: Any) -> Any:
    return functools.partial(optax_lamb.lamb, layer_axes=train_bert.layer_axes, **options)


class Run(NamedTuple):
    lamb: Any
    dtype: Any = jnp.bfloat16
    sets_masters: bool = True


BASELINE = Run(unstacked_lamb, jnp.float32)
RUNS = {
    "12-byte": Run(ours()),
    "12-byte-cast": Run(ours(), sets_masters=False),
    "3-byte": Run(ours(master_weights="split8", moment_dtype="packed2")),
    "2-byte": Run(ours(master_weights="stochastic", moment_dtype="packed2")),
    "optax-bf16": Run(unstacked_lamb, sets_masters=False),
}


def train(run: Run, args: argparse.Namespace, graph: Any, weights: Any, text: MaskedText) -> Any:
    """The masters at the end, on the host."""
    tx = train_bert.make_optimizer(args, run.lamb)
    step = jax.jit(functools.partial(train_bert.train_step, graph, tx), donate_argnums=(0, 1))
    params = jax.tree.map(functools.partial(jnp.array, dtype=run.dtype), weights)
    state = tx.init(params)
    if run.sets_masters:
        params, state = optax_lamb.set_master_params(state, params, weights)
    for i in trange(args.steps):
        batches = text.batch(args.seed, i, (args.accumulate, args.batch))
        params, state, _ = jax.block_until_ready(step(params, state, batches))
    return jax.device_get(optax_lamb.master_params(state, params))


def main(argv: list[str] | None = None) -> None:
    parser = train_bert.argument_parser()
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    args = parser.parse_args(argv)
    source = bert.Source(args.model)
    config, start = source.config, source.load()
    text = MaskedText(common.read_text(args.text), source.tokenizer, args.length)
    graph, held_out = bert.abstract(config, args.compute)[0], text.held_out(args.held_out_rows)
    wanted = train(BASELINE, args, graph, start, text)

    def row(name: str, weights: Any) -> dict[str, Any]:
        distance, move = (optax.tree.norm(optax.tree.sub(x, wanted)) for x in (weights, start))
        return {
            "weights": name,
            "held-out loss": f"{train_bert.held_out_loss(graph, weights, held_out):.4f}",
            "% of fp32's own move": float(100 * distance / move),
        }

    rows = [row("start", start), row("optax-fp32", wanted)]
    rows += [row(name, train(RUNS[name], args, graph, start, text)) for name in args.only]
    workloads.print_table(f"After {args.steps} steps", rows)


if __name__ == "__main__":
    main()
