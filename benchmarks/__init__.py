"""Run a benchmark from the root of a checkout, as in `python -m benchmarks.speed.timing`."""

import sys
from pathlib import Path

# Several benchmarks import the examples, which find their own modules beside them.
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))
