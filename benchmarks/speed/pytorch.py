"""PyTorch's fused AdamW, the fastest peer, as contenders for the timing benchmark."""

import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks.speed.stopwatch import Runner

# The bytes per parameter that a step must move. With master copies, the bf16 gradients are widened
# first, and the new weights are narrowed afterwards.
LEAST_BYTES = {"torch.adamw": 28, "torch.adamw-masters": 6 + 28 + 6}


def why_absent() -> str | None:
    """Why it cannot be timed on the device that JAX has. None if it can."""
    if importlib.util.find_spec("torch") is None:
        return "PyTorch is not installed"
    import torch

    backend = jax.default_backend()
    is_usable = backend == "cpu" or (backend == "gpu" and torch.cuda.is_available())
    return None if is_usable else f"this PyTorch cannot use the {backend.upper()}"


def stepper(name: str, weights: list[np.ndarray], grads: list[np.ndarray]) -> tuple[Any, Any]:
    """The model's parameters, and the function that steps them in place."""
    import torch

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    dtype = torch.bfloat16 if name.endswith("masters") else torch.float32
    params, own_grads = (
        [torch.tensor(x, dtype=dtype, device=device) for x in arrays] for arrays in (weights, grads)
    )
    masters, wide_grads = ([x.float() for x in arrays] for arrays in (params, own_grads))
    for master, grad in zip(masters, wide_grads, strict=True):
        master.grad = grad
    optimizer = torch.optim.AdamW(masters, lr=1e-3, weight_decay=0.01, fused=True)

    def step_with_masters() -> None:
        torch._foreach_copy_(wide_grads, own_grads)
        optimizer.step()
        torch._foreach_copy_(params, masters)

    return params, step_with_masters if dtype == torch.bfloat16 else optimizer.step


def runner(name: str, cut: Callable[[Any, int], dict[str, np.ndarray]], steps: int) -> Runner:
    def load() -> Callable[[], None]:
        import torch

        params, step = stepper(name, *(list(cut(np.float32, i).values()) for i in (0, 1)))

        def run() -> None:
            for _ in range(steps):
                step()
            if params[0].is_cuda:
                torch.cuda.synchronize()

        return run

    return Runner(load, steps)
