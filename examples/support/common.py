"""What the examples share: text, flags, compute, sharding, files and plots."""

import argparse
import contextlib
import hashlib
import json
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from support import pinned_pool

AnyMesh = Mesh | AbstractMesh  # An abstract one serves to compile for devices that are not there.
in_bytes = EngFormatter("B", places=1)  # Writes a size as "1.5 GB".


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
    if "\0" in text:
        raise SystemExit(f"--text {path} has NUL characters, as UTF-16 does. Save it as UTF-8.")
    if re.match(r'\s*\[?\s*\{.{0,10000}?"messages"\s*:\s*\[', text, re.DOTALL):
        raise SystemExit(
            f"--text {path} holds chats in JSON, and would be read as plain text. For "
            "finetune_lm.py, give it a name that ends in .jsonl, or in .json for one array."
        )
    if not text.strip():
        raise SystemExit(f"--text {path} is empty. Give a file with some text in it.")
    return text


def split_sequences(tokens: np.ndarray, length: int, unit: str) -> tuple[np.ndarray, np.ndarray]:
    """Cuts tokens into sequences, and holds out every tenth: returns `(training, held_out)`."""
    require_ten_sequences(len(tokens), 10 * length, unit)
    return hold_out(tokens[: len(tokens) // length * length].reshape(-1, length))


def hold_out(sequences: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sequences to train on, and every tenth, which is held out."""
    return np.delete(sequences, np.s_[9::10], axis=0), sequences[9::10]


def require_ten_sequences(found: int, needed: int, unit: str) -> None:
    if found < needed:
        raise SystemExit(
            f"--text is too short: it has {found} {unit}, and at least {needed} are needed. Give a "
            "longer file."
        )


def spread_sequences(sequences: np.ndarray, most: int) -> np.ndarray:
    """At most so many sequences, evenly spaced."""
    return sequences[:: -(-len(sequences) // most)]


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


def default_compute() -> str:
    """A CPU is faster in float32, and a GPU below compute capability 8 has no bf16 products."""
    major = getattr(jax.devices()[0], "compute_capability", "").partition(".")[0]
    return "float32" if jax.default_backend() == "cpu" or major in ("5", "6", "7") else "bfloat16"


def add_compute_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--compute",
        choices=["bfloat16", "float32"],
        default=default_compute(),
        help="the dtype of the matrix products; default: bfloat16 where the device is fast in it. "
        "From Ampere on, a GPU rounds the operands of float32 products to TF32",
    )


def look_up(table: jax.Array, tokens: jax.Array, compute: Any) -> jax.Array:
    """The rows of an embedding, in the dtype `compute`.

    A row's gradient is a sum over all its lookups, in the dtype of the table. In bf16 a sum of ones
    stops at 256, so the table is widened first. XLA widens only the rows that it reads.
    """
    return table.astype(jnp.float32)[tokens].astype(compute)


def check_batch(sequences: int) -> None:
    if sequences % jax.device_count():
        raise SystemExit(f"--batch must be a multiple of the {jax.device_count()} devices.")


def shardings(tree: Any, mesh: AnyMesh, on_host: bool = False) -> Any:
    """Splits the last axis of every matrix that divides evenly, and replicates the rest.

    With `on_host`, all arrays but the scalars lie in the host's memory.
    """

    def of_leaf(leaf: Any) -> NamedSharding:
        is_split = leaf.ndim >= 2 and not leaf.shape[-1] % mesh.size
        spec = PartitionSpec(*[None] * (leaf.ndim - 1), "data") if is_split else PartitionSpec()
        memory = "pinned_host" if on_host and leaf.ndim else "device"
        return NamedSharding(mesh, spec, memory_kind=memory)

    return jax.tree.map(of_leaf, tree)


def placed(shapes: Any, layout: Any) -> Any:
    """Shapes that have these shardings, and their kinds of memory."""
    return jax.tree.map(
        lambda x, at: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=at), shapes, layout
    )


def replace_value(variable: Any, value: np.ndarray) -> None:
    """Frees the array in an NNX variable, and only then puts `value` on its devices."""
    old = variable.get_value()
    sharding = old.sharding
    old.delete()
    variable.set_value(jax.device_put(value, sharding))


def hash_of(arrays: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.tobytes())
    return digest.hexdigest()[:16]


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=1, ensure_ascii=False), encoding="utf-8")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        raise SystemExit(
            f"Cannot fetch the arrays for {path}: {error}\nIf pinned host memory has run out, "
            f"raise {pinned_pool.LIMIT}, and run the same command again."
        ) from None
    except Exception as error:  # Orbax and safetensors raise no OSError for a full disk.
        raise SystemExit(
            f"Cannot write to {path}: {error}\nMake room there, or make it writable, and run the "
            "same command again."
        ) from None


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SystemExit(f"Cannot use --out {path}: {error.strerror}. Give a folder.") from None


def new_plot(panels: int = 1) -> tuple[Figure, Any]:
    figure = Figure(figsize=(6.4 * panels, 4), layout="constrained")
    return figure, figure.subplots(1, panels)


def save_plot(figure: Figure, path: Path) -> None:
    with writing(path):
        figure.savefig(path, dpi=110)
    print(f"Saved {path}")
