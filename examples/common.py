"""What the examples share: reading text, checking flags, and saving plots."""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from matplotlib.figure import Figure


def read_text(path: Path | None) -> str:
    """The user's UTF-8 file, or by default the Python documentation that ships with Python."""
    if path is None:
        return "\n".join(topics.values())
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SystemExit(
            f"Cannot read --text {path}: {error.strerror}. Give a text file."
        ) from None
    except UnicodeDecodeError:
        raise SystemExit(f"--text {path} is not UTF-8. Save it as UTF-8 and try again.") from None
    if not text.strip():
        raise SystemExit(f"--text {path} is empty. Give a file with some text in it.")
    return text


def split_rows(tokens: np.ndarray, length: int, unit: str) -> tuple[np.ndarray, np.ndarray]:
    """Cuts tokens into rows, and holds out every tenth: returns `(training, held_out)`."""
    if len(tokens) < 10 * length:
        raise SystemExit(
            f"--text is too short: it has {len(tokens)} {unit}, and at least {10 * length} are "
            "needed. Give a longer file."
        )
    rows = tokens[: len(tokens) // length * length].reshape(-1, length)
    return np.delete(rows, np.s_[9::10], axis=0), rows[9::10]


def positive_int(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def seed(text: str) -> int:
    if not 0 <= int(text) < 2**32:
        raise argparse.ArgumentTypeError(f"must be from 0 to 2**32 - 1, not {text}")
    return int(text)


def positive_float(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
    return float(text)


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SystemExit(f"Cannot use --out {path}: {error.strerror}. Give a folder.") from None


def new_plot(panels: int = 1) -> tuple[Figure, Any]:
    figure = Figure(figsize=(6.4 * panels, 4), layout="constrained")
    return figure, figure.subplots(1, panels)


def save_plot(figure: Figure, path: Path) -> None:
    figure.savefig(path, dpi=110)
    print(f"Saved {path}")
