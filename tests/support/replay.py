"""Runs a function on the CPU as XLA rewrote it for an H100.

That shows what the GPU compiler's rewrites do to the numbers, such as a rounding that it drops.
The arithmetic is still the CPU's. Reading HLO back in needs private names of JAX.
"""

import re

import jax
import jax.extend
import numpy as np

import effort
from benchmarks.counts import compiled

_ANNOTATIONS = r", (metadata|frontend_attributes|sharding|control-predecessors|backend_config)=.*"
_BITCAST = r"^  (ROOT )?(%\S+) = (\w+)(\[\S*?\])\S* bitcast\((%\S+)\)"
# One operation at a time, and quick to compile. LLVM would join different multiplications and
# additions in the two programs, and a last bit sometimes tips a rounding.
_UNFUSED = effort.LOW | {"xla_disable_hlo_passes": "fusion"}


def jit_for_cpu(function):
    """XLA's own program for the CPU, with the arithmetic of the replay."""
    jitted = jax.jit(function, compiler_options=_UNFUSED)
    return lambda *args: jitted(*jax.device_put(args, jax.devices("cpu")[0]))


def on_h100(function, *args):
    """`function(*args)`, by the program that XLA optimised for an H100."""
    jitted = jax.jit(function, keep_unused=True)
    text = compiled.compile_for("h100", jitted, args).as_text()
    inputs = jax.device_put(jax.tree.leaves(args), jax.devices("cpu")[0])
    results = jax.tree.structure(jitted.eval_shape(*args))
    return results.unflatten(_load(_for_the_cpu(text)).execute(inputs))


def _for_the_cpu(text):
    """Turns each fusion into a call, and each bitcast into a change of type and then of shape."""
    text = re.sub(_ANNOTATIONS, "", text[text.index("\n%") :])
    text = re.sub(r" fusion\((.*?)\), kind=\w+, calls=", r" call(\1), to_apply=", text)
    types = dict(re.findall(r"(%\S+) = \w+(\[\S*) ", text))

    def rewrite(match):
        root, name, dtype, shape, operand = match.groups("")
        assert _is_row_major(types[name]) and _is_row_major(types[operand]), match[0]
        return (
            f"  {name}.bits = {dtype}{types[operand]} bitcast-convert({operand})\n"
            f"  {root}{name} = {dtype}{shape} reshape({name}.bits)"
        )

    return "HloModule replay\n" + re.sub(_BITCAST, rewrite, text, flags=re.MULTILINE)


def _is_row_major(shape_and_layout):
    """Otherwise a bitcast would also transpose."""
    shape, _, layout = shape_and_layout.partition("]")
    lengths, order = ([int(n) for n in re.findall(r"\d+", x)] for x in (shape, layout))
    order = [axis for axis in order if lengths[axis] != 1]
    return order == sorted(order, reverse=True)


def _load(text):
    from jax._src import compiler
    from jax._src.interpreters import mlir
    from jax._src.lib.mlir import ir
    from jaxlib import _hlo, _jax, xla_client

    module = _hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto()
    cpu, devices = jax.extend.backend.get_backend("cpu"), jax.devices("cpu")[:1]
    flags = _UNFUSED | {"xla_allow_excess_precision": False}
    options = compiler.get_compile_options(1, 1, env_options_overrides=flags)
    with mlir.make_ir_context():
        code = ir.Module.parse(_jax.mlir.hlo_to_stablehlo(module))
        return compiler.compile_or_get_cached(
            cpu, code, np.array(devices), options, [], xla_client.DeviceList(tuple(devices))
        )
