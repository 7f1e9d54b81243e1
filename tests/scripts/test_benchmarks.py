"""The benchmarks' own arithmetic and plumbing. No timing is asserted."""

import json
import math
import os
import re
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import train_transformer
from benchmarks import report, workloads
from benchmarks.accuracy import peers
from benchmarks.counts import compiled, machine_code
from benchmarks.speed import pytorch, stopwatch, timing

HLO = """
ENTRY %main (p: bf16[8,4]) -> f32[8] {
  %p = bf16[8,4]{1,0:T(8,128)(2,1)} parameter(0)
  %f = (f32[8]{0}, /*index=1*/pred[], bf16[8,4]{1,0}) fusion(%p, %p), kind=kLoop, calls=%body
  ROOT %g = f32[8]{0} get-tuple-element(%f), index=0
}
"""
LISTING = """
        /*0000*/       S2R R0, SR_TID.X ;
.L_x_0:
        /*0010*/   @P1 BRA `(.L_x_0) ;
.L_x_1:
        /*0020*/       LDG.E.64.CONSTANT R2, desc[UR4][R4.64] ;
        /*0030*/  @!P0 FADD R6, R2, R6 ;
        /*0040*/   @P0 BRA `(.L_x_1) ;
        /*0050*/       EXIT ;
"""


def test_instructions_are_counted_in_the_loop_that_reads_memory():
    assert machine_code.reading_loop(LISTING) == ["LDG.E.64.CONSTANT", "FADD", "BRA"]
    assert [machine_code.Pass(10, x, 4).bound for x in (33, 161)] == [10, 16.1]


def test_bytes_are_counted_from_operands_and_results():
    assert compiled.instructions(HLO)[1] == ("f", "fusion", 32, 64 + 32 + 1 + 64)


@pytest.mark.parametrize(
    ("tree", "leaves", "size"),
    [
        ("bert", 199, 109_482_240),
        ("stacked", 23, 109_482_240),
        ("resnet", 161, 25_557_032),
        ("decoder", 197, 124_439_808 + 768 * 50257),
        ("adapters", 128, 8_388_608),
    ],
)
def test_trees_have_their_models_sizes(tree, leaves, size):
    shapes = workloads.TREES[tree]()
    assert (len(shapes), sum(map(math.prod, shapes.values()))) == (leaves, size)


def test_the_loop_takes_every_step():
    loop = stopwatch.looped(lambda x, dx: (x + dx,), 7)
    assert loop((jnp.zeros(()), jnp.ones(())))[0] == 7


@pytest.fixture
def tiny_trees(monkeypatch):
    monkeypatch.setitem(workloads.TREES, "small", lambda: {"kernel": (3, 59), "bias": (3,)})
    monkeypatch.setattr(timing, "COPIED", 1024)
    monkeypatch.setattr(jax, "clear_caches", lambda: None)  # Other tests share the traces.
    monkeypatch.setattr(stopwatch.gc, "freeze", lambda: None)


def test_timing_holds_one_contenders_arrays_at_a_time(tiny_trees, tmp_path, monkeypatch):
    cut, alive = timing.Weights.cut, []

    def watched(self, dtype, start):
        if start == 0:
            alive.append(sum(x.shape == (3, 59) for x in jax.live_arrays()))
        return cut(self, dtype, start)

    monkeypatch.setattr(timing.Weights, "cut", watched)
    names, path = ["optax.lamb", "lamb-fp16-scaled", "sgd-2byte", "no-op"], tmp_path / "results"
    timing.main(["--trees", "small", "--rounds", "2", "--json", str(path), "--only", *names])
    assert [row["contender"] for row in json.loads(path.read_text())[0]["rows"]] == names
    assert alive == [0] * 8


def test_every_row_of_the_suites_is_known_and_traces():
    known = workloads.contenders("bert")
    assert set(" ".join(timing.SUITES.values()).split()) <= {*known, *pytorch.LEAST_BYTES, "no-op"}
    for contender in known.values():
        inputs = workloads.abstract_inputs({"kernel": (3, 5), "bias": (3,)}, contender)
        assert jax.eval_shape(workloads.stepper(contender.optimizer), *inputs)[0] == inputs[0]


@pytest.mark.parametrize("name", pytorch.LEAST_BYTES)
def test_pytorchs_contenders_take_the_steps_of_adamw(name):
    pytest.importorskip("torch", reason='Needs `pip install ".[parity]"`.')
    weights, grads = np.ones(3, np.float32), np.float32([1, -1, 2])
    (found,), step = pytorch.stepper(name, [weights], [grads])
    tx = optax.adamw(1e-3, weight_decay=0.01)
    state = tx.init(weights)
    for _ in range(50):  # In bf16 alone, each step would be rounded away.
        step()
        weights, state = workloads.stepper(tx)(weights, state, grads)
    np.testing.assert_allclose(found.float(), weights.astype(str(found.dtype)[6:]), rtol=1e-5)


def test_pytorch_is_timed_only_on_the_device_that_jax_has(tiny_trees, capsys, monkeypatch):
    torch = pytest.importorskip("torch", reason='Needs `pip install ".[parity]"`.')
    rows = timing.measure("small", list(pytorch.LEAST_BYTES), rounds=1, steps=1)["rows"]
    assert [row["contender"] for row in rows] == list(pytorch.LEAST_BYTES)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="No contender"):
        timing.measure("small", ["torch.adamw"], rounds=1, steps=1)
    assert "left out: this PyTorch cannot use the GPU" in capsys.readouterr().out


def test_the_peers_table_judges_whatever_is_installed(tiny_trees, tmp_path, monkeypatch, capsys):
    def idle(rate):
        """It never steps, gathers a copy of the weights, and fails on explicit axes."""

        def step(params, state, grads):
            return params, jax.tree.map(lambda x: jnp.sort(x.ravel()), params)

        return peers.Optimizer(lambda params: step(params, None, None)[1], step)

    with mock.patch("importlib.util.find_spec", return_value=None):
        found = peers.contenders()
    assert capsys.readouterr().out.count("is left out: it is not installed") == 2
    chosen = {"optax-fp32": found["optax-fp32"], "3-byte": found["3-byte"], "idle": idle}
    monkeypatch.setattr(peers, "contenders", lambda: chosen)
    monkeypatch.setattr(train_transformer, "LAYERS", 0)
    path = tmp_path / "results"
    peers.main(["--seeds", "1", "--steps", "200", "--tree", "small", "--json", str(path)])
    full, ours, other = (list(row.values())[1:] for row in json.loads(path.read_text()))
    assert full[1:] == [0, 0, 1, *["8.00 bytes, 0 collectives"] * 2]
    assert abs(ours[1]) < 0.5 and ours[2] < 30 and ours[4:] == ["3.00 bytes, 0 collectives"] * 2
    assert other[1] > 5 and other[2] == 100
    assert other[4].startswith("8.00 bytes") and " 0 coll" not in other[4] and "Error" in other[5]


def test_the_report_goes_on_after_a_failure_and_says_so(tmp_path, monkeypatch):
    stages = {"First": ["-c", "raise SystemExit('déjà vu')"], "Second": ["-c", "print(6 * 7)"]}
    monkeypatch.setattr(report, "stages", lambda: stages)
    with pytest.raises(SystemExit, match=r"These failed: First\."):
        report.main(["--out", str(tmp_path / "new/report.md")])
    text = (tmp_path / "new/report.md").read_text(encoding="utf-8")
    assert f"jax {jax.__version__}" in text
    assert "déjà vu\n```\n\nFailed" in text and "42\n```\n\nDone" in text


def test_a_stage_that_is_cut_short_keeps_its_rows(tmp_path, monkeypatch):
    endless = "import threading; print('a row'); threading.Event().wait()"
    monkeypatch.setattr(report, "stages", lambda: {"First": ["-c", endless], "Second": ["-V"]})
    report.main(["--out", str(tmp_path / "report.md"), "--minutes", "0.05"])
    text = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert "a row\n```\n\nCut short" in text and "## Second\n\nLeft out" in text


def test_the_first_table_comes_from_a_checkout_that_is_not_installed(tmp_path, monkeypatch):
    """The stage runs as it is, but on a tiny tree, and with a module from the user's own path."""
    (tmp_path / "tiny.py").write_text(
        "import sys, optax_lamb; from benchmarks import workloads\n"
        "from benchmarks.speed import timing\n"
        "workloads.TREES['large'], timing.COPIED = lambda: {'leaf': (4, 8)}, 64\n"
        "print(optax_lamb.__file__); timing.main(sys.argv[3:])"
    )
    first = next(iter(report.stages().values()))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(report, "stages", lambda: {"First": ["-m", "tiny", *first]})
    report.main(["--out", str(tmp_path / "report.md")])
    text = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert str(report.ROOT / "optax_lamb") in text and "% of bandwidth" in text
    rows = re.findall(r"^ *(\S*(?:lamb|adamw)\S*) +\d", text, re.MULTILINE)
    assert [name for name in rows if name not in pytorch.LEAST_BYTES] == [
        "optax.lamb",
        "lamb-12byte",
        "lamb-3byte",
        "optax.adamw",
        "adamw-12byte",
        "adamw-3byte",
    ]
    assert all(name in text for name in pytorch.LEAST_BYTES)  # As rows, or as left out.


def test_nvidias_tools_may_come_from_the_path(tmp_path, monkeypatch):
    monkeypatch.setattr(machine_code, "_TOOLS", tmp_path / "no wheels")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(FileNotFoundError, match=r"pip install"):
        machine_code.tools()
    wanted = [tmp_path / name for name in ("ptxas", "nvdisasm")]
    for path in wanted:
        path.touch(0o755)
    assert machine_code.tools() == list(map(str, wanted))


SCRIPTS = [x for x in report.ROOT.glob("benchmarks/*/*.py") if "__main__" in x.read_text("utf-8")]


def test_every_benchmark_loads_from_a_checkout_with_no_pythonpath():
    pytest.importorskip("torch", reason="The parity scripts need it.")
    modules = ", ".join(f"benchmarks.{x.parent.name}.{x.stem}" for x in SCRIPTS)
    environment = {name: x for name, x in os.environ.items() if name != "PYTHONPATH"}
    command = [sys.executable, "-c", f"import {modules}"]
    assert len(SCRIPTS) > 10
    assert subprocess.run(command, cwd=report.ROOT, env=environment).returncode == 0
