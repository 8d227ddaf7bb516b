"""What `inspect`, `verify` and `run` need to know about each checkpoint of a run. It executes no stored code."""

import contextlib
import json
from typing import Any, NamedTuple

from rllib_restore_fix.console import suppress_log_warnings
from rllib_restore_fix.errors import CorruptCheckpointError, RestoreError
from rllib_restore_fix.formats import layouts
from rllib_restore_fix.formats.discovery import VerifiedCheckpoint, open_verified
from rllib_restore_fix.formats.parsers.limits import ReaderLimitError
from rllib_restore_fix.manager.stop_conditions import ITERATION, STEPS, Metrics
from rllib_restore_fix.serialization.columns import Codec
from rllib_restore_fix.storage.location import Location

VALID, CORRUPT, UNSUPPORTED = "valid", "CORRUPT", "UNSUPPORTED"
PLAIN_CODEC = Codec([], bytes, bytes, unpack_unknown=lambda fields: fields)
"""Decodes objects as their stored fields, and leaves pickles as bytes."""
_LAYOUTS_WITH_CHECKSUMS = (layouts.SAVER_BUNDLE, layouts.SAVED_MODEL, layouts.TORCH_MODEL)
_RUN_SIDECAR, _RESULT_FILE = "run", "result.json"


class CheckpointStatus(NamedTuple):
    """The outcome of checking every file of a checkpoint."""

    status: str
    detail: str
    checkpoint: VerifiedCheckpoint | None
    """None unless the checkpoint can be restored."""


def check_checkpoint(directory: Location) -> CheckpointStatus:
    """Check every file of the checkpoint at `directory`."""
    try:
        with suppress_log_warnings():
            checkpoint = open_verified(directory)
            checkpoint.verify(checkpoint.manifest.parity if checkpoint.manifest else ())
        if checkpoint.corruption:
            detail = f"{' '.join(checkpoint.corruption)} The checkpoint can still be restored."
            return CheckpointStatus(CORRUPT, detail, checkpoint)
        return CheckpointStatus(VALID, f"{directory} ({_describe_verification(checkpoint)})", checkpoint)
    except CorruptCheckpointError as error:
        return CheckpointStatus(CORRUPT, str(error), None)
    except RestoreError as error:
        return CheckpointStatus(UNSUPPORTED, str(error), None)


def _describe_verification(checkpoint: VerifiedCheckpoint) -> str:
    """Return which checks `checkpoint` passed. A stock checkpoint is also parsed, which can raise `RestoreError`."""
    if checkpoint.manifest:
        return f"{len(checkpoint.manifest.files)} files match"
    try:
        layout = checkpoint.record.layout
    except ReaderLimitError:
        return "stock checkpoint, without checksums; too large to parse, but no pickle is truncated"
    if layout in _LAYOUTS_WITH_CHECKSUMS:
        return f"{layout}, whose weights match"
    return "stock checkpoint, without checksums"


def read_stored_result(checkpoint: VerifiedCheckpoint) -> dict[str, Any]:
    """Return the result of the iteration that `checkpoint` saved. A stock checkpoint has only its counters."""
    counters: dict[str, Any] = {}
    with contextlib.suppress(RestoreError):
        counters[ITERATION] = checkpoint.iteration
        if checkpoint.manifest and checkpoint.manifest.info:
            counters[STEPS] = checkpoint.manifest.info.get("env_steps")
            with suppress_log_warnings():
                last_result = checkpoint.read_sidecar(_RUN_SIDECAR, PLAIN_CODEC)[0].get("last_result")
            return (last_result if isinstance(last_result, dict) else {}) | counters
        counters[STEPS] = checkpoint.record.counters.get("num_env_steps_sampled")
    return counters


def read_logged_returns(run_directory: Location) -> dict[float | None, float | None]:
    """Return the mean return of each iteration in the `result.json` of `run_directory`, if it has one."""
    returns = {}
    file = run_directory / _RESULT_FILE
    for line in file.read_bytes().splitlines() if file.is_file() else ():
        with contextlib.suppress(ValueError, AttributeError, RecursionError):
            metrics = Metrics(json.loads(line))
            returns[metrics.get_value(ITERATION)] = metrics.get_mean_return()
    return returns
