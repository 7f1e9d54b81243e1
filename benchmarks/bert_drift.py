"""How far bf16 runs of the BERT example end from an fp32 `optax.lamb` run.

Run `examples/train_bert.py` first, then this with the same flags. It trains the two `optax.lamb`
baselines from the same float32 weights on the same batches.

It imports the example, so run it with PYTHONPATH=examples.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from tqdm import trange

import bert
import common
import train_bert
import workloads
from masked_text import MaskedText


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


def main(argv: list[str] | None = None) -> None:
    args = train_bert.argument_parser().parse_args(argv)
    config, tokenizer, start = bert.load(args.model)
    graph = bert.abstract(config)[0]
    text = MaskedText(common.read_text(args.text), tokenizer, args.length)
    tx = train_bert.make_optimizer(args, unstacked_lamb)
    step = jax.jit(functools.partial(train_bert.train_step, graph, tx), donate_argnums=(0, 1))

    ends = {"start": start, "optax_lamb bf16 (masters)": bert.load(str(args.out / "model"))[2]}
    for dtype in ("float32", "bfloat16"):
        params = jax.tree.map(functools.partial(jnp.array, dtype=dtype), start)
        state = tx.init(params)
        for i in trange(args.steps, desc=dtype):
            batches = text.batch(args.seed, i, (args.accumulate, args.batch))
            params, state, _ = jax.block_until_ready(step(params, state, batches))
        ends[f"optax.lamb {dtype}"] = params

    def distance(params: Any) -> float:
        wide = optax.tree.cast(params, jnp.float32)
        return float(optax.tree.norm(optax.tree.sub(wide, ends["optax.lamb float32"])))

    held_out = text.held_out(args.held_out_rows)
    rows = [
        {
            "weights": name,
            "held-out loss": f"{train_bert.held_out_loss(graph, params, held_out):.4f}",
            "distance from fp32": f"{distance(params):.4f}",
            "% of fp32's own move": 100 * distance(params) / distance(start),
        }
        for name, params in ends.items()
    ]
    workloads.print_table(f"After {args.steps} steps", rows)


if __name__ == "__main__":
    main()
