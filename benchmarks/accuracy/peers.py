"""Trains and times our small AdamW beside `flashoptim-jax` and `rollfast`, if installed."""

import functools
import importlib.util
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import optax_lamb
import train_transformer
from benchmarks import workloads
from benchmarks.accuracy import transformer
from benchmarks.counts import compiled
from benchmarks.speed import stopwatch, timing
from support import common

DECAY, DEVICES = 0.01, 4
SHARDED_SHAPE = 1024, 1024


class Optimizer(NamedTuple):
    """The peers do not all have Optax's interface, so this is a whole step."""

    init: Callable[[Any], Any]
    step: Callable[[Any, Any, Any], tuple[Any, Any]]  # From `params, state, grads`.
    dtype: Any = jnp.bfloat16


def float32(rate: optax.ScalarOrSchedule) -> Optimizer:
    tx = optax.adamw(rate, weight_decay=DECAY)
    return Optimizer(tx.init, workloads.stepper(tx), jnp.float32)


def ours(mode: str, rate: optax.ScalarOrSchedule) -> Optimizer:
    tx = optax_lamb.adamw(rate, weight_decay=DECAY, **transformer.MODES[mode][1])
    return Optimizer(tx.init, workloads.stepper(tx))


def flashoptim(rate: optax.ScalarOrSchedule, fused: bool) -> Optimizer:
    import flashoptim_jax

    return Optimizer(*flashoptim_jax.flash_adamw(rate, weight_decay=DECAY, fused=fused))


def rollfast(rate: optax.ScalarOrSchedule) -> Optimizer:
    """Its 8-bit moments, with weights that are rounded at random."""
    import rollfast

    tx = rollfast.adamw8(rate, weight_decay=DECAY)

    def step(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
        count, inner = state
        updates, inner = tx.update(grads, inner, params)
        return rollfast.apply_updates(params, updates, jax.random.key(count)), (count + 1, inner)

    return Optimizer(lambda params: (jnp.zeros((), jnp.int32), tx.init(params)), step)


def contenders() -> dict[str, Callable[[optax.ScalarOrSchedule], Optimizer]]:
    found: dict[str, Any] = {"optax-fp32": float32}
    found |= {mode: functools.partial(ours, mode) for mode in ("5-byte", "3-byte", "2-byte")}
    if is_installed("flashoptim_jax"):
        found["flashoptim"] = functools.partial(flashoptim, fused=False)
        if jax.default_backend() == "gpu":  # Its own kernel runs nowhere else.
            found["flashoptim-fused"] = functools.partial(flashoptim, fused=True)
    if is_installed("rollfast"):
        found["rollfast"] = rollfast
    return found


def is_installed(module: str) -> bool:
    if not (found := importlib.util.find_spec(module) is not None):
        print(f"{module} is left out: it is not installed.")
    return found


def train(optimizer: Optimizer, steps: int, seeds: int) -> list[tuple[float, np.ndarray]]:
    """For each seed, the held-out loss and the move of the weights that the user would ship."""
    vocabulary, training, held_out = train_transformer.read_sequences(None)

    def model(seed: int) -> Any:
        width, compute = train_transformer.WIDTH, common.default_compute()
        return nnx.split(
            train_transformer.Transformer(vocabulary, width, jnp.bfloat16, compute, seed)
        )

    def flat(params: Any) -> np.ndarray:
        return np.concatenate([np.ravel(x).astype(float) for x in jax.tree.leaves(params)])

    loss = jax.jit(functools.partial(train_transformer.loss_of, model(0)[0]))
    clip = optax_lamb.rescale_and_clip(max_norm=1.0)

    @jax.jit
    def step(params: Any, state: Any, rows: jax.Array) -> tuple[Any, Any]:
        grads, _ = clip.update(jax.grad(loss)(params, rows), clip.init(params))
        return optimizer.step(params, state, grads)

    results = []
    for seed in range(seeds):
        params = start = optax.tree.cast(nnx.to_pure_dict(model(seed)[1]), optimizer.dtype)
        state, rng = optimizer.init(params), np.random.default_rng(seed)
        for _ in range(steps):
            params, state = step(params, state, rng.choice(training, train_transformer.BATCH))
        results.append((float(loss(params, held_out)), flat(params) - flat(start)))
    return results


def runner(optimizer: Optimizer, weights: timing.Weights) -> stopwatch.Runner:
    def make() -> tuple[Any, Any, Any]:
        params, grads = (jax.tree.map(jnp.array, weights.cut(optimizer.dtype, i)) for i in (0, 1))
        return params, optimizer.init(params), grads

    steps = timing.steps_for(sum(map(math.prod, weights.shapes.values())))
    return stopwatch.jax_runner(optimizer.step, jax.eval_shape(make), make, steps)


def state_bytes(optimizer: Optimizer, shapes: workloads.Shapes) -> float:
    params = {name: jax.ShapeDtypeStruct(x, optimizer.dtype) for name, x in shapes.items()}
    state = jax.tree.leaves(jax.eval_shape(optimizer.init, params))
    return sum(x.size * x.dtype.itemsize for x in state) / sum(map(math.prod, shapes.values()))


def sharded_cost(optimizer: Optimizer, axis_type: AxisType) -> str:
    """What a step costs on a leaf that is split by columns, with bytes summed over the devices."""
    mesh = jax.make_mesh((DEVICES,), ("x",), (axis_type,), devices=jax.devices("cpu")[:DEVICES])
    columns = NamedSharding(mesh, PartitionSpec(None, "x"))
    try:
        with jax.set_mesh(mesh):
            params = {"leaf": jnp.ones(SHARDED_SHAPE, optimizer.dtype, device=columns)}
            step = jax.jit(optimizer.step)
            _, state = step(params, optimizer.init(params), params)
            text = step.lower(params, state, params).compile().as_text() or ""
    except Exception as error:  # A peer's failure is a result.
        return type(error).__name__
    opcodes = [x.opcode for x in compiled.instructions(text)]
    held = sum(x.data.nbytes for leaf in jax.tree.leaves(state) for x in leaf.addressable_shards)
    collectives = sum(bool(compiled.COLLECTIVE.fullmatch(x)) for x in opcodes)
    return f"{held / math.prod(SHARDED_SHAPE):.2f} bytes, {collectives} collectives"


def main(argv: list[str] | None = None) -> None:
    parser = workloads.argument_parser(__doc__)
    parser.add_argument("--seeds", type=workloads.count, default=3)
    parser.add_argument("--steps", type=workloads.count, default=600, help="of training")
    parser.add_argument("--tree", choices=workloads.TREES, default="bert", help="to time")
    args = parser.parse_args(argv)

    schedule = transformer.schedule(transformer.LEARNING_RATES["adamw"], args.steps)
    makers, shapes = contenders(), workloads.TREES[args.tree]()
    trained = {name: train(make(schedule), args.steps, args.seeds) for name, make in makers.items()}
    weights, optimizers = timing.Weights(shapes), {k: make(1e-3) for k, make in makers.items()}
    seconds = stopwatch.interleave({k: runner(x, weights) for k, x in optimizers.items()}, rounds=5)

    rows = []
    for name, optimizer in optimizers.items():
        pairs = list(zip(trained[name], trained["optax-fp32"], strict=True))
        excess = [loss / wanted - 1 for (loss, _), (wanted, _) in pairs]
        distance = [np.linalg.norm(a - b) / np.linalg.norm(b) for (_, a), (_, b) in pairs]
        rows.append(
            {
                "contender": name,
                "bytes": state_bytes(optimizer, shapes),
                "loss, % over fp32": float(100 * np.mean(excess)),
                "distance, % of its move": float(100 * np.mean(distance)),
                "time, x fp32": float(seconds[name][1] / seconds["optax-fp32"][1]),
                "split, automatic axes": sharded_cost(optimizer, AxisType.Auto),
                "explicit axes": sharded_cost(optimizer, AxisType.Explicit),
            }
        )
    device = jax.devices()[0].device_kind
    workloads.print_table(f"AdamW, {args.seeds} seed(s); {args.tree} timed on {device}", rows)
    workloads.save(args.json, rows)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", DEVICES)
    main()
