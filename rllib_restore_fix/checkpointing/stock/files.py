"""Loads the state files of a stock checkpoint. Like RLlib, this executes the code in their pickles."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ray.rllib.utils.checkpoints import try_import_msgpack

from rllib_restore_fix.errors import RestoreError, describe_error
from rllib_restore_fix.state.codec import pickling


def unpickle_file(file: Path, loads: Callable[[bytes], Any] = pickling.loads) -> Any:
    """Return `loads` of the content of `file`. Raises `RestoreError` if that fails."""
    try:
        return loads(file.read_bytes())
    except Exception as error:
        raise RestoreError(
            f"{file} cannot be loaded: {describe_error(error)}. It needs the code, and the versions of Ray, Python and "
            "NumPy, that wrote it. Without them, convert the checkpoint with `rllib-restore upgrade OLD NEW`."
        ) from error


def load_state(directory: Path, stem: str = "state") -> Any:
    """Return the content of the msgpack or pickle file in `directory` whose name without the suffix is `stem`."""
    msgpack_file = directory / f"{stem}.msgpack"
    if msgpack_file.exists():
        return try_import_msgpack(error=True).unpackb(msgpack_file.read_bytes(), strict_map_key=False)
    pt_file = directory / f"{stem}.pt"  # Ray 2.40 uses this suffix for a module's pickle.
    return unpickle_file(pt_file if pt_file.exists() else directory / f"{stem}.pkl")
