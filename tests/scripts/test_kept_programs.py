"""The tests' own store of compiled programs must never hand out a wrong one."""

import os
import subprocess

import jax
import jax.numpy as jnp
import pytest

import kept_programs
from benchmarks.counts import compiled
from kept_programs import Store

DAMAGE = {
    "empty": lambda content, other: b"",
    "cut short": lambda content, other: content[:-1],
    "one bit": lambda content, other: content[:-1] + bytes([content[-1] ^ 1]),
    "another program's file": lambda content, other: other,
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_program_counts_as_absent_and_is_replaced(name, tmp_path):
    store = Store(tmp_path)
    store.put("a", b"first")
    (path,) = tmp_path.iterdir()
    store.put("b", b"second")
    (other,) = set(tmp_path.iterdir()) - {path}
    path.write_bytes(DAMAGE[name](path.read_bytes(), other.read_bytes()))
    assert (store.get("a"), store.get("b")) == (None, b"second")
    store.put("a", b"first")
    assert store.get("a") == b"first"


def test_another_processor_gets_none(tmp_path):
    Store(tmp_path).put("a", b"first")
    assert Store(tmp_path, "another").get("a") is None


def test_only_unused_programs_are_dropped(tmp_path):
    store = Store(tmp_path)
    store.put("used", b"first")
    store.put("unused", b"second")
    (tmp_path / "notes").touch()
    for path in tmp_path.iterdir():
        os.utime(path, (0, 0))
    store.get("used")
    store.drop_unused()
    assert (store.get("used"), store.get("unused")) == (b"first", None)
    assert (tmp_path / "notes").exists()


def test_a_new_process_loads_a_program_unless_it_has_changed(tmp_path):
    script, folder = tmp_path / "script.py", tmp_path / "programs"
    script.write_text("import sys, jax; print(jax.jit(lambda x: x * int(sys.argv[1]))(7))")

    def run(factor):
        environment = os.environ | {"TEST_PROGRAMS": str(folder)}
        printed = subprocess.check_output(kept_programs.python(script, factor), env=environment)
        return int(printed), {x.stat().st_ino for x in folder.iterdir()}

    first, again, changed = run(2), run(2), run(3)
    assert first == again and first[0] == 14 and len(first[1]) == 1
    assert changed[0] == 21 and changed[1] > first[1]


def test_a_program_for_an_h100_is_described_again_only_if_nothing_has_changed(tmp_path, h100):
    compilations = []

    def compile_(lowered, options):
        compilations.append(lowered.compile(options))
        return compilations[-1]

    def described(factor, device="one", **options):
        lowered = compiled.lower_for("h100", jax.jit(lambda x: x * factor), [jnp.ones(9)])
        recall = kept_programs.keeping_descriptions(Store(tmp_path), compile_, device)
        return recall(lowered, compiled.OPTIONS["h100"] | options)

    described(2)
    again, (first,) = described(2), compilations
    assert again.as_text() == first.as_text()
    assert again.memory_analysis().output_size_in_bytes == 9 * 4
    assert "constant(3)" in described(3).as_text()
    described(2, "another"), described(2, **compiled.WITH_CUBLAS)
    assert len(compilations) == 4
