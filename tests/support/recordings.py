"""The runs in `tests/golden/`, and how closely they can be repeated."""

import json
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "golden"
CASES = json.loads((FOLDER / "manifest.json").read_text())["cases"]
TOLERANCE, FP16_ROUNDING = 2e-5, 2.0**-10
