"""The rules in float64 NumPy, one tensor at a time. It shares no code with the package."""

import numpy as np


def f64(x):
    return np.asarray(x).astype(np.float64)


def clamp(x, bounds):
    low, high = bounds
    x = x if low is None else max(x, low)
    return x if high is None else min(x, high)


def lamb(
    w,
    grads,
    learning_rate,
    b1=0.9,
    b2=0.999,
    eps=1e-6,
    eps_root=0.0,
    weight_decay=0.0,
    bias_correction=True,
    grad_averaging=True,
    decoupled_decay=False,
    always_adapt=True,
    weight_norm_bounds=(None, None),
    ratio_bounds=(None, None),
):
    """Returns the last weights and the last ratio."""
    w, m, v = f64(w), 0.0, 0.0
    for t, g in enumerate(map(f64, grads), start=1):
        m = b1 * m + (1 - b1 if grad_averaging else 1) * g
        v = b2 * v + (1 - b2) * g**2
        c1, c2 = (1 - b1**t, 1 - b2**t) if bias_correction else (1, 1)
        u = m / c1 / (np.sqrt(v / c2 + eps_root) + eps)
        if decoupled_decay:
            w = (1 - learning_rate * weight_decay) * w
        else:
            u = u + weight_decay * w
        top, bottom = clamp(np.linalg.norm(w), weight_norm_bounds), np.linalg.norm(u)
        adapts = (always_adapt or weight_decay != 0) and top > 0 and bottom > 0
        ratio = clamp(top / bottom, ratio_bounds) if adapts else 1.0
        w = w - learning_rate * ratio * u
    return w, ratio


def sgd(w, grads, rates, momentum, nesterov, weight_decay, lr_in_momentum):
    w, b = f64(w), 0.0
    for g, rate in zip(map(f64, grads), rates, strict=True):
        d = g + weight_decay * w
        if lr_in_momentum:
            b, old = momentum * b + rate * d, b
            w = w - ((1 + momentum) * b - momentum * old if nesterov else b)
        else:
            b = momentum * b + d
            w = w - rate * (d + momentum * b if nesterov else b)
    return w


def caffe2_fp16(w, g, b, rate, momentum, weight_decay, nesterov):
    """One step of the all-fp16 kernel: the step, the buffer and the weights."""

    def r(x):
        return f64(f64(x).astype(np.float16))

    w, g, b, rate, momentum, weight_decay = map(r, (w, g, b, rate, momentum, weight_decay))
    carried = r(momentum * b)
    b = r(rate * r(weight_decay * w + g) + carried)
    step = r(r(momentum * b + b) - carried) if nesterov else b
    return tuple(x.astype(np.float16) for x in (step, b, w - step))
