"""Keeps the programs that the tests compile, for other workers and for later runs.

JAX names a program by a hash of its code, the compiler's version and every flag, so a changed
program is never mistaken for an old one. JAX's own store is not enough, though. It writes in place,
so a worker could read half a program, and it does not always notice a damaged file.

Run as a script, this runs another script with the same store: `kept_programs.py SCRIPT [ARGS]`.
"""

import contextlib
import hashlib
import json
import os
import runpy
import sys
import time
import types
import zlib
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import platformdirs
from jax._src import compilation_cache, compiler

FOLDER = Path(os.environ.get("TEST_PROGRAMS") or platformdirs.user_cache_dir("optax-lamb-tests"))
KEPT_SECONDS = 14 * 24 * 3600
# Machine code suits only the kind of processor that it was compiled on.
PROCESSOR = repr((np.show_config(mode="dicts")["SIMD Extensions"], os.cpu_count()))


class Store:
    """Each file starts with a hash of its name and its program. Any other file counts as absent."""

    def __init__(self, folder, processor=PROCESSOR):
        self.folder, self.processor = folder, processor
        folder.mkdir(parents=True, exist_ok=True)

    def get(self, key):
        path = self._path(key)
        with contextlib.suppress(OSError):
            content = path.read_bytes()
            checksum, program = content[:32], content[32:]
            if checksum == _checksum(path, program):
                os.utime(path)
                return program
        return None

    def put(self, key, program):
        path = self._path(key)
        draft = path.with_suffix(f".{os.getpid()}")
        with contextlib.suppress(OSError):  # A full disk only costs time.
            draft.write_bytes(_checksum(path, program) + program)
            draft.replace(path)

    def drop_unused(self):
        for path in self.folder.glob("program-*"):
            with contextlib.suppress(OSError):  # Another run may have dropped it.
                if path.stat().st_mtime < time.time() - KEPT_SECONDS:
                    path.unlink()

    def _path(self, key):
        return (
            self.folder / f"program-{hashlib.sha256((self.processor + key).encode()).hexdigest()}"
        )


def _checksum(path, program):
    return hashlib.sha256(path.name.encode() + program).digest()


def use(store):
    """Only for the CPU: JAX cannot load a program for a GPU that is not there."""
    jax.config.update("jax_compilation_cache_dir", str(store.folder))
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache._get_cache = lambda backend: store if backend.platform == "cpu" else None


class _AlreadyKept(Exception):
    """Ends a compilation before it starts."""


def keeping_descriptions(store, compile_, device_description):
    """`compile_`, for programs that are only read. Their text and their memory are kept."""

    def compile_or_recall(*args, **kwargs):
        keys, original = [], compiler.compile_or_get_cached

        def look_up(backend, module, devices, options, *others):
            key = compilation_cache.get_cache_key(module, devices, options, backend)
            keys.append(f"description {device_description} {key}")
            if description := store.get(keys[0]):
                raise _AlreadyKept(description)
            return original(backend, module, devices, options, *others)

        try:
            with mock.patch.object(compiler, "compile_or_get_cached", look_up):
                description = _describe(compile_(*args, **kwargs))
            for key in keys:  # There is none if this process has compiled it before.
                store.put(key, description)
        except _AlreadyKept as kept:
            (description,) = kept.args
        text, sizes = json.loads(zlib.decompress(description))
        memory = types.SimpleNamespace(**sizes)
        return types.SimpleNamespace(as_text=lambda: text, memory_analysis=lambda: memory)

    return compile_or_recall


def _describe(program):
    memory = program.memory_analysis()
    sizes = {name: getattr(memory, name) for name in dir(memory) if name.endswith("_in_bytes")}
    return zlib.compress(json.dumps([program.as_text(), sizes]).encode(), level=1)


def python(script, *arguments):
    """The command that runs a script in a new process, with the kept programs."""
    return [sys.executable, __file__, str(script), *map(str, arguments)]


if __name__ == "__main__":
    use(Store(FOLDER))
    del sys.argv[0]
    sys.path[0] = str(Path(sys.argv[0]).parent)  # The script must not find the tests' modules.
    runpy.run_path(sys.argv[0], run_name="__main__")
