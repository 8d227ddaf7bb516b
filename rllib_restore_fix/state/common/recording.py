"""The rows that a runner has recorded for offline training and not yet written, and the counter in its file names."""

from __future__ import annotations

import re
from pathlib import PurePosixPath
from typing import Any, NamedTuple, TypedDict

from pyarrow import fs
from ray.rllib.offline import DatasetWriter, JsonWriter

from rllib_restore_fix.state.core.part import Part, RestoreContext, SaveContext

_PART_NAME = "recording"
# Rows that were encoded with other values of these settings cannot share a file with new rows.
_FORMAT_SETTINGS = ("output_write_episodes", "output_compress_columns")


class RecordingState(TypedDict):
    """The stored recording state of one runner."""

    rows: list[Any]
    file_counter: int


class _Writer(NamedTuple):
    """An object that writes recordings, and the names of its attributes. A name is None if it has no such state."""

    value: Any
    rows_attribute: str | None
    counter_attribute: str | None


def _find_writer(runner: object) -> _Writer | None:
    if hasattr(runner, "_sample_counter") and hasattr(runner, "_samples"):
        return _Writer(runner, "_samples", "_sample_counter")
    output_writer = getattr(runner, "output_writer", None)
    if isinstance(output_writer, DatasetWriter):
        return _Writer(output_writer, "samples", None)
    # It flushes every batch.
    return _Writer(output_writer, None, "file_index") if isinstance(output_writer, JsonWriter) else None


def _capture_recording(runner: object, context: SaveContext) -> RecordingState | None:
    if (writer := _find_writer(runner)) is None:
        return None
    return {
        "rows": list(getattr(writer.value, writer.rows_attribute)) if writer.rows_attribute else [],
        "file_counter": int(getattr(writer.value, writer.counter_attribute)) if writer.counter_attribute else 0,
    }


def _get_drop_reason(writer: _Writer | None, context: RestoreContext) -> str | None:
    """Return why `writer` cannot receive the saved rows, or None."""
    if writer is None or writer.rows_attribute is None:
        return "output changed"
    if keys := [key for key in _FORMAT_SETTINGS if key in context.changed_settings]:
        return f"{', '.join(keys)} changed"
    # Several runners may receive the same state, and each would write its rows.
    return None if context.is_same_worker else "the runners or their number of environments changed"


def _check_recording(runner: object, saved: RecordingState, context: RestoreContext) -> None:
    if saved["rows"] and (reason := _get_drop_reason(_find_writer(runner), context)):
        context.record_loss(_PART_NAME, f"the rows that were not yet written are dropped, because {reason}")


def _apply_recording(runner: object, saved: RecordingState, context: RestoreContext) -> None:
    writer = _find_writer(runner)
    if writer and writer.rows_attribute:
        setattr(writer.value, writer.rows_attribute, [] if _get_drop_reason(writer, context) else list(saved["rows"]))
    _advance_file_counter(runner, context, saved["file_counter"])


def _advance_file_counter(runner: object, context: RestoreContext, saved_counter: int = 0) -> None:
    """Never decrease the counter, because the saved run may have written more files after the save."""
    writer = _find_writer(runner)
    if writer and writer.counter_attribute:
        counters = [saved_counter, getattr(writer.value, writer.counter_attribute), *_list_used_counters(runner)]
        setattr(writer.value, writer.counter_attribute, max(counters))


def _list_used_counters(runner: Any) -> list[int]:
    """Return the counters in the names that an `OfflineSingleAgentEnvRunner` of this index has already written."""
    if not hasattr(runner, "subdir_path"):
        return []
    # Ray Data's "local:" scheme means the filesystem of this node.
    directory = str(PurePosixPath(re.sub(r"^local:/*", "/", str(runner.output_path)), runner.subdir_path))
    filesystem = runner.filesystem_object or fs.LocalFileSystem()
    if not isinstance(filesystem, fs.FileSystem):
        filesystem = fs.PyFileSystem(fs.FSSpecHandler(filesystem))
    try:
        entries = filesystem.get_file_info(fs.FileSelector(directory, allow_not_found=True))
    except (OSError, ValueError):
        return []  # RLlib also continues to train if its output is unreachable.
    matches = (re.match(rf"{re.escape(runner.worker_path)}-(\d+)", entry.base_name) for entry in entries)
    return [int(match[1]) for match in matches if match]


RECORDING: Part[Any, RecordingState] = Part(
    _PART_NAME, _capture_recording, _apply_recording, _check_recording, fallback=_advance_file_counter
)
