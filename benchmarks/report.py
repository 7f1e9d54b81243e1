"""Runs the core tests and the timings on the device that JAX finds, and writes a report to send us.

It needs `pip install ".[test]"`, and the jax for your device.
"""

import argparse
import os
import platform
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ("optax", "jax", "numpy", "timm", "torch", "flashoptim", "rollfast")
ENVIRONMENT = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "PYTHONUTF8": "1",
    "PYTHONPATH": "examples",
}


def stages() -> dict[str, list[str]]:
    """Arguments for Python. Each stage is a process, so that it finds the device empty."""
    workers = str(min(8, os.cpu_count() or 1))
    return {
        "Devices": ["-c", "import jax; print([x.device_kind for x in jax.devices()])"],
        "Core tests": ["-m", "pytest", "--quick", "-n", workers, "-q", "--tb=short"],
        "Timings": ["benchmarks/timing.py", "--trees", "bert", "large", "--suites", "core"],
        "Small modes and their peers": ["benchmarks/peers.py", "--seeds", "1"],
    }


def versions() -> str:
    found = {x.name: x.version for x in metadata.distributions() if x.name.startswith(PACKAGES)}
    return ", ".join(f"{name} {version}" for name, version in sorted(found.items()))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/report.md"))
    args = parser.parse_args(argv)
    args.out.parent.mkdir(parents=True, exist_ok=True)

    failed = []
    with args.out.open("w", encoding="utf-8", buffering=1) as report:

        def write(text: str) -> None:
            report.write(text)
            print(text, end="", flush=True)

        system = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"
        write(
            f"# optax_lamb report\n\n{system}, Python {platform.python_version()}, {versions()}\n"
        )
        for title, arguments in stages().items():
            write(f"\n## {title}\n\n```text\n")
            start = time.perf_counter()
            with subprocess.Popen(
                [sys.executable, *arguments],
                cwd=ROOT,
                env=os.environ | ENVIRONMENT,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
            ) as process:
                for line in process.stdout or ():
                    write(line.rstrip() + "\n")
            outcome = "Failed" if process.returncode else "Done"
            write(f"```\n\n{outcome} after {time.perf_counter() - start:.0f} s.\n")
            failed += [title] if process.returncode else []
    print(f"\nWrote {args.out}")
    if failed:
        raise SystemExit(f"These failed: {', '.join(failed)}. The report has their output.")


if __name__ == "__main__":
    main()
