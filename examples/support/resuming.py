"""What makes a run survive a kill: a folder tied to its settings, its checkpoints and its log."""

import contextlib
import json
import math
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import filelock
import jax
import numpy as np
import orbax.checkpoint as ocp
from orbax.checkpoint.experimental.v1 import options as saving

import optax_lamb
from support import common

SAVED_GB_AT_A_TIME = 8
_DRAFT = "settings.partial"  # The settings get their real name only once they are written whole.
_LOCK = "run.lock"


@contextlib.contextmanager
def locked(out: Path) -> Iterator[None]:
    """Keeps any other run out of the folder. A run that is killed releases it too."""
    saved_settings(out)  # A folder of other files is refused before anything is written there.
    lock = filelock.FileLock(out / _LOCK, blocking=False)
    with common.writing(out):
        try:
            lock.acquire()
        except filelock.Timeout:
            raise SystemExit(
                f"Another run is using --out {out}. Wait for it, or give another --out."
            ) from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # Windows cannot delete a file that is open.
            (out / _LOCK).unlink()
        lock.release()


def saved_settings(out: Path) -> dict[str, Any] | None:
    """The settings of the run in `out`. None if the folder is new, or has nothing to lose."""
    common.make_folder(out)
    if all(x.name in (_DRAFT, _LOCK) for x in out.iterdir()):
        return None
    try:
        saved = json.loads((out / "settings.json").read_bytes())
        saved["model hash"]
    except (OSError, ValueError, KeyError, TypeError):
        raise SystemExit(f"--out {out} holds other files. Give a new or empty folder.") from None
    folders = [out / "checkpoints", *out.glob("checkpoints/*")]
    return saved if (out / "model").exists() or any(map(_holds_a_checkpoint, folders)) else None


def check_folder(out: Path, settings: dict[str, Any], checkpoints: Path) -> None:
    """Makes sure that `out` is writable, and is new or holds a run with these settings."""
    saved = saved_settings(out)
    with common.writing(out):
        tempfile.TemporaryFile(dir=out).close()
    if saved is None:
        return
    given = json.loads(json.dumps(settings))  # Tuples come back as lists.
    if changed := [f"{k} was {saved.get(k)}" for k, v in given.items() if saved.get(k) != v]:
        raise SystemExit(
            f"--out {out} holds a run with another configuration: {'; '.join(changed)}. "
            "Use its settings to resume it, or give another --out."
        )
    if (out / "model").exists() and not _holds_a_checkpoint(checkpoints):
        raise SystemExit(
            f"--out {out} holds a trained model, and no checkpoint to go on from. Give another "
            f"--out. To train that model further, also give --model {out / 'model'}."
        )


def claim_folder(out: Path, settings: dict[str, Any], checkpoints: Path) -> None:
    """Checks `out`, and records the settings if it is new."""
    check_folder(out, settings, checkpoints)
    if saved_settings(out) is None:
        with common.writing(out):
            common.write_json(out / _DRAFT, settings)
            (out / _DRAFT).replace(out / "settings.json")


def require_room(out: Path, size: int) -> None:
    """Stops unless the disk lets `out` grow to so many bytes."""
    used = sum(path.stat().st_size for path in out.rglob("*") if path.is_file())
    if (lacking := size - used - shutil.disk_usage(out).free) > 0:
        raise SystemExit(
            f"The disk of --out {out} is too full for the checkpoints and the model. Free "
            f"{common.in_bytes(lacking)}, or give another --out."
        )


def _holds_a_checkpoint(folder: Path) -> bool:
    return any(path.name.isdigit() for path in folder.glob("*"))


class _InBatches(saving.SerializationStatusCallback):
    """Without this priority, Orbax copies all arrays to the host at once, whatever its limit is."""

    def key_priority(self, keypath: Any) -> Any:
        return saving.TransferPriority.ASYNCHRONOUS_DEPRIORITIZED


def gb_on_their_way(tree: Any) -> int:
    """How much of a checkpoint the host holds at a time, between the disk and the run's arrays.

    Orbax refuses to restore an array that is not smaller than its limit.
    """
    largest = max((x.size * x.dtype.itemsize for x in jax.tree.leaves(tree)), default=0)
    return max(math.ceil(SAVED_GB_AT_A_TIME), largest // 10**9 + 1)


def _handler(restored_gb: int) -> ocp.PyTreeCheckpointHandler:
    """A GPU's arrays pass through a pinned pool of 64 GiB, which a large run would overflow."""
    handlers = ocp.type_handlers
    by_type = handlers.create_type_handler_registry(
        (jax.Array, handlers.ArrayHandler(callback=_InBatches())),
        (np.ndarray, handlers.NumpyHandler()),
    )
    return ocp.PyTreeCheckpointHandler(
        save_device_host_concurrent_gb=SAVED_GB_AT_A_TIME,
        restore_concurrent_gb=restored_gb,
        type_handler_registry=by_type,
    )


class Metrics:
    """A log in JSON Lines. It starts by dropping the steps that are about to be taken again."""

    def __init__(self, path: Path, steps_done: int) -> None:
        self._path, end = path, 0
        with common.writing(path), path.open("a+b") as file:
            file.seek(0)
            for line in file if steps_done else ():
                if not line.endswith(b"\n") or json.loads(line)["step"] > steps_done:
                    break
                end += len(line)
            file.truncate(end)

    def add(self, step: int, **values: Any) -> None:
        line = json.dumps({"step": step} | {name: float(x) for name, x in values.items()})
        with common.writing(self._path), self._path.open("a", encoding="utf-8") as file:
            file.write(line + "\n")


class Checkpoints:
    """Keeps the latest checkpoint of a run in a folder. Use it in a `with` statement."""

    def __init__(self, folder: Path, shapes: Any = None) -> None:
        options = ocp.CheckpointManagerOptions(max_to_keep=1, cleanup_tmp_directories=True)
        self._folder, handler = folder, _handler(gb_on_their_way(shapes))
        with self._reading():
            self._manager = ocp.CheckpointManager(
                folder.resolve(), options=options, item_handlers=handler
            )
        self.steps_done: int = self._manager.latest_step() or 0

    def __enter__(self) -> "Checkpoints":
        return self

    def __exit__(self, *_: Any) -> None:
        self._manager.close()

    def save(self, steps_done: int, tree: Any) -> None:
        with common.writing(self._folder):
            self._manager.save(steps_done, args=ocp.args.PyTreeSave(tree))
            self._manager.wait_until_finished()  # The next step reuses these arrays' memory.
        self.steps_done = steps_done

    def stop_for_divergence(self, step: int, quantity: str = "loss") -> NoReturn:
        also = ", and give another --out" if self.steps_done else ""
        fault = f"The {quantity} is not finite at step {step}"
        fault += ", though the loss is" if quantity == "gradient" else ""
        raise SystemExit(f"{fault}. Lower --learning-rate{also}.")

    def restore(self, fresh: Any) -> Any:
        """The saved tree, sharded like a `fresh` one, which is deleted first to make room."""

        def released(x: Any) -> Any:
            if not isinstance(x, jax.Array):
                return x
            x.delete()
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)

        with self._reading():
            optax_lamb.check_saved_state(self._manager.item_metadata(self.steps_done), fresh)
            target = jax.tree.map(released, fresh)
            placement = ocp.checkpoint_utils.construct_restore_args(target)
            # Checkpoints from before optax_lamb 0.2.0 list variables that hold nothing. The check
            # above has made sure that a partial restore passes over no array.
            args = ocp.args.PyTreeRestore(target, placement, partial_restore=True)
            restored = self._manager.restore(self.steps_done, args=args)
        print(f"Resuming after step {self.steps_done}")
        return restored

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each file of a checkpoint has its own error for damage.
            raise SystemExit(
                f"Cannot resume from {self._folder}: {error}\nTo start afresh, give another --out."
            ) from None
