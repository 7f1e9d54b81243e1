"""Checking what an example's step computes in, and that it compiles for an H100."""

import re
import types
from unittest import mock

import jax

from benchmarks.counts import compiled
from support import common


def dtypes_of_products(step, *arguments):
    """The dtypes in which a GPU takes the operands of the matrix products and convolutions."""
    text = step.trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    found = set()
    for line in re.findall(r"stablehlo\.(?:dot_general|convolution).*", text):
        # Attention's backward pass has a float32 operand, but names the precision to round it to.
        named = re.findall(r"[lr]hs_precision_type = (\w+)", line)
        found.update(named or re.findall(r"x(b?f\d+)>", line.split(" : ")[-1].split("->")[0]))
    return found


def assert_compiles_for_an_h100(step, *arguments):
    program = compiled.compile_for("h100", step, arguments, **compiled.WITH_CUBLAS)
    assert "__cublas" in program.as_text()


def assert_compiles_for_a_t4(step, *arguments):
    program = compiled.compile_for("t4", step, arguments, **compiled.WITH_CUBLAS)
    assert "__cublas" in program.as_text()


def as_if_on(backend, compute_capability=None):
    """Within this block, the examples pick their defaults for such a device."""
    device = types.SimpleNamespace(compute_capability=compute_capability)
    devices = [device if compute_capability else object()]
    return mock.patch.multiple(jax, default_backend=lambda: backend, devices=lambda: devices)


def default_on_a_t4():
    with as_if_on("gpu", "7.5"):
        return common.default_compute()
