"""What makes a run survive a kill: a folder that is tied to its settings, and its checkpoints."""

import json
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

import common
import optax_lamb


def check_folder(out: Path, settings: dict[str, Any]) -> None:
    """Makes sure that `out` is new, or holds a run with the same settings."""
    common.make_folder(out)
    if not any(out.iterdir()):
        return
    try:
        saved = json.loads((out / "settings.json").read_bytes())
    except (OSError, ValueError):
        raise SystemExit(f"--out {out} holds other files. Give a new or empty folder.") from None
    given = json.loads(json.dumps(settings))  # Tuples come back as lists.
    if changed := [f"{k} was {saved.get(k)}" for k, v in given.items() if saved.get(k) != v]:
        raise SystemExit(
            f"--out {out} holds a run with another configuration: {'; '.join(changed)}. "
            "Use its settings to resume it, or give another --out."
        )


def claim_folder(out: Path, settings: dict[str, Any]) -> None:
    """Checks `out`, and records the settings if it is new."""
    check_folder(out, settings)
    if not any(out.iterdir()):
        common.write_json(out / "settings.json", settings)


class Checkpoints:
    """Keeps the latest checkpoint of a run in a folder. Use it in a `with` statement."""

    def __init__(self, folder: Path) -> None:
        options = ocp.CheckpointManagerOptions(max_to_keep=1, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(
            folder.resolve(), options=options, item_handlers=ocp.PyTreeCheckpointHandler()
        )
        self.steps_done: int = self._manager.latest_step() or 0

    def __enter__(self) -> "Checkpoints":
        return self

    def __exit__(self, *_: Any) -> None:
        self._manager.close()

    def save(self, steps_done: int, tree: Any) -> None:
        self._manager.save(steps_done, args=ocp.args.PyTreeSave(tree))
        self._manager.wait_until_finished()  # The next step reuses these arrays' memory.

    def restore(self, fresh: Any) -> Any:
        """The saved tree, sharded like a `fresh` one, which is deleted first to make room."""

        def released(x: Any) -> Any:
            if not isinstance(x, jax.Array):
                return x
            x.delete()
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)

        try:
            optax_lamb.check_saved_state(self._manager.item_metadata(self.steps_done), fresh)
            target = jax.tree.map(released, fresh)
            placement = ocp.checkpoint_utils.construct_restore_args(target)
            # Checkpoints from before optax_lamb 0.2.0 list variables that hold nothing. The check
            # above has made sure that a partial restore passes over no array.
            args = ocp.args.PyTreeRestore(target, placement, partial_restore=True)
            restored = self._manager.restore(self.steps_done, args=args)
        except (OSError, ValueError) as error:
            raise SystemExit(
                f"Cannot resume from {self._manager.directory}: {error}\n"
                "To start afresh, give another --out."
            ) from None
        print(f"Resuming after step {self.steps_done}")
        return restored
