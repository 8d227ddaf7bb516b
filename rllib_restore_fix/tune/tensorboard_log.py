"""Truncates a trial's TensorBoard events at a step, so that its curves have each step once."""

import fnmatch
import struct
from collections.abc import Iterator
from pathlib import Path

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import masked_crc32c

from rllib_restore_fix.storage.commit import write_atomically
from rllib_restore_fix.storage.location import Location

EVENT_FILES = "events.out.tfevents.*"
# TensorBoard reads files in the order of their names, which otherwise contain the creation time here.
_MERGED_FILE = "events.out.tfevents.0000000000.kept"
# A record is its length, the length's checksum, the event, and the event's checksum.
_HEADER, _LENGTH_BYTES, _FOOTER_BYTES = struct.Struct("<QI"), 8, 4
_METRIC_TAG_PREFIX, _HYPERPARAMETER_TAG_PREFIX = "ray/tune/", "_hparams_/"


def is_trial_event_file(file: Location) -> bool:
    """Return whether `file` contains the trial's results, and not events from a user's own `SummaryWriter`."""
    if file.name == _MERGED_FILE:
        return True
    if not fnmatch.fnmatch(file.name, EVENT_FILES) or file.is_directory():
        return False
    tags = {value.tag for event, _ in _iter_events(file.read_bytes()) for value in event.summary.value}
    metric_tags = {tag for tag in tags if not tag.startswith(_HYPERPARAMETER_TAG_PREFIX)}
    return bool(metric_tags) and all(tag.startswith(_METRIC_TAG_PREFIX) for tag in metric_tags)


def truncate_events(directory: Path, first_dropped_step: int) -> int:
    """Merge the trial's event files into one with the events before `first_dropped_step`, and return its last step."""
    files = [file for file in sorted(directory.glob(EVENT_FILES)) if is_trial_event_file(Location.resolve(file))]
    records, last_step = [], 0
    for file in files:
        for step, record in iter_event_records(file.read_bytes()):
            # Step 0 marks metadata, which may occur anywhere.
            if step < first_dropped_step and (not step or step >= last_step):
                records.append(record)
                last_step = step or last_step
    if files:
        write_atomically(Location.resolve(directory / _MERGED_FILE), b"".join(records))
    for file in files:
        if file.name != _MERGED_FILE:
            file.unlink()
    return last_step


def iter_event_records(content: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the step and the bytes of each record of an event file, up to the first truncated one."""
    for event, record in _iter_events(content):
        yield event.step, record


def _iter_events(content: bytes) -> Iterator[tuple[Event, bytes]]:
    start = 0
    while start + _HEADER.size <= len(content):
        length, checksum = _HEADER.unpack_from(content, start)
        end = start + _HEADER.size + length + _FOOTER_BYTES
        if end > len(content) or checksum != masked_crc32c(content[start : start + _LENGTH_BYTES]):
            return
        yield Event.FromString(content[start + _HEADER.size : end - _FOOTER_BYTES]), content[start:end]
        start = end
