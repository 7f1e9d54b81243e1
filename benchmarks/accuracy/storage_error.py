"""How far each storage's master ends from float32 weights that are given the same steps."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import optax

import optax_lamb
from benchmarks import workloads

SIZE, STEPS, WEIGHT, STEP = 2**16, 300, 0.02, 2e-5


def walk(tx: optax.GradientTransformation, start: jax.Array, steps: jax.Array) -> jax.Array:
    def take(carry: Any, step: jax.Array) -> tuple[Any, None]:
        update, state = tx.update(step, carry[1], carry[0])
        return (optax.apply_updates(carry[0], update), state), None

    (end, state), _ = jax.lax.scan(take, (start, tx.init(start)), steps)
    return optax_lamb.master_params(state, end)


def main() -> None:
    args = workloads.argument_parser(__doc__).parse_args()
    draws = jax.random.normal(jax.random.key(0), (1 + STEPS, SIZE))
    storages, steps, rows = ("float32", "split", "split8", "stochastic", None), STEP * draws[1:], []
    for storage, dtype, update in itertools.product(
        storages, ("bfloat16", "float16"), (None, "float32")
    ):
        start = (WEIGHT * draws[0]).astype(dtype)
        wanted = walk(optax.identity(), start.astype(jnp.float32), steps)
        # A split storage's dither starts the masters elsewhere, which is no error of the steps.
        options: Any = {"storage": storage, "update_dtype": update, "dither": storage == "float32"}
        tx = optax_lamb.with_master_weights(optax.identity(), **options)
        error = walk(tx, start, steps) - wanted
        share = jnp.linalg.norm(error) / jnp.linalg.norm(wanted - start)
        rows.append(
            {
                "storage": str(storage),
                "dtype": dtype,
                "update_dtype": str(update),
                "% of masters that differ": 100 * float(jnp.mean(error != 0)),
                "error / distance moved": f"{share:.1e}",
            }
        )
    workloads.print_table(f"After {STEPS} random steps", rows)
    workloads.save(args.json, rows)


if __name__ == "__main__":
    main()
