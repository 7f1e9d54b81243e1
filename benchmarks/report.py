"""Runs timings and the core tests on the device that JAX finds, and writes a report to send us.

It runs from a checkout, installed or not, and uses no network. The timings need only JAX and Optax,
and the later stages need the packages of the extra `test`. Each table is written as it comes.
"""

import argparse
import os
import platform
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ("optax", "jax", "numpy", "flashoptim", "rollfast", "torch")
DONE, FAILED, CUT_SHORT = "Done", "Failed", "Cut short"


def stages() -> dict[str, list[str]]:
    """Arguments for Python, the quickest first. Each is a process, which finds the device empty."""
    timing = ["-m", "benchmarks.speed.timing", "--suites", "first", "--rounds", "3", "--trees"]
    workers = str(min(8, os.cpu_count() or 1))
    return {
        "One large leaf": [*timing, "large"],
        "BERT-base, stacked for a scan": [*timing, "stacked"],
        "BERT-base": [*timing, "bert"],
        "Core tests": ["-m", "pytest", "tests/core", "-n", workers, "-q", "--tb=short"],
        "Small modes and their peers": [
            "-m",
            "benchmarks.accuracy.peers",
            "--seeds",
            "1",
            "--tree",
            "stacked",
        ],
    }


def environment() -> dict[str, str]:
    return os.environ | {
        "PYTHONUNBUFFERED": "1",
        "PYTHONUTF8": "1",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }


def run_stage(arguments: list[str], seconds: float, write: Callable[[str], None]) -> str:
    """Writes each line of the stage's output as it comes, and returns how the stage ended."""
    with subprocess.Popen(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    ) as process:
        end = time.monotonic() + seconds
        timer = threading.Timer(seconds, process.kill)
        timer.daemon = True
        timer.start()
        for line in process.stdout or ():
            write(line.rstrip() + "\n")
        timer.cancel()
    if not process.returncode:
        return DONE
    return CUT_SHORT if time.monotonic() >= end else FAILED


def versions() -> str:
    found = {x.name: x.version for x in metadata.distributions() if x.name.startswith(PACKAGES)}
    return ", ".join(f"{name} {version}" for name, version in sorted(found.items()))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/report.md"))
    parser.add_argument("--minutes", type=float, default=8, help="for all stages; a CPU needs 20")
    args = parser.parse_args(argv)
    if not args.minutes > 0:
        parser.error("--minutes must be above 0")
    args.out.parent.mkdir(parents=True, exist_ok=True)

    failed, deadline = [], time.monotonic() + 60 * args.minutes
    with args.out.open("w", encoding="utf-8", buffering=1) as report:

        def write(text: str) -> None:
            report.write(text)
            print(text, end="", flush=True)

        system = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"
        write(
            f"# optax_lamb report\n\n{system}, Python {platform.python_version()}, {versions()}\n"
        )
        for title, arguments in stages().items():
            write(f"\n## {title}\n\n")
            if (start := time.monotonic()) >= deadline:
                write("Left out. It needs more --minutes.\n")
                continue
            write("```text\n")
            outcome = run_stage(arguments, deadline - start, write)
            write(f"```\n\n{outcome} after {time.monotonic() - start:.0f} s.\n")
            failed += [title] if outcome == FAILED else []
    print(f"\nWrote {args.out}")
    if failed:
        raise SystemExit(f"These failed: {', '.join(failed)}. The report has their output.")


if __name__ == "__main__":
    main()
