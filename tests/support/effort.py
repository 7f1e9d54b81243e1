"""Chooses how hard the CPU's compiler works on a test's programs.

With low effort, a program compiles in a quarter of the time and runs several times slower. XLA
still rewrites and fuses its operations, but then makes simpler machine code for them.
"""

import contextlib
import os
from unittest import mock

import jax
from jax._src import compiler

LOW = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
if jax.__version_info__ < (0, 11):  # Later versions have only the new emitters, which are slower.
    LOW["xla_cpu_use_fusion_emitters"] = False
_IS_LOW = jax.make_user_context(False)  # JAX keeps the programs for each of its values apart.


@contextlib.contextmanager
def low():
    def with_flags(*args, original=compiler.get_compile_options, **kwargs):
        kwargs["env_options_overrides"] = LOW | (kwargs.get("env_options_overrides") or {})
        return original(*args, **kwargs)

    with _IS_LOW(True), mock.patch.object(compiler, "get_compile_options", with_flags):
        yield


def low_in_a_new_process():
    """The environment variables with which a new process compiles as `low` does."""
    flags = (f"--{name}={value}".lower() for name, value in LOW.items())
    return os.environ | {"XLA_FLAGS": " ".join([os.environ["XLA_FLAGS"], *flags])}
