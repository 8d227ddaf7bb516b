"""Checks on the files of a stock algorithm directory. They work on files of any size, in bounded memory."""

import contextlib
import io
import json
import posixpath
import re
from collections.abc import Iterator

from rllib_restore_fix.errors import CorruptCheckpointError
from rllib_restore_fix.formats.layouts import METADATA_FILES, STATE_SUFFIXES
from rllib_restore_fix.formats.parsers.limits import UnsupportedCheckpointError, UnsupportedFormat
from rllib_restore_fix.formats.parsers.pickle_scanner import iter_opcodes
from rllib_restore_fix.storage.location import Location
from rllib_restore_fix.storage.rllib_paths import (
    ALGORITHM_FILE,
    CONSTRUCTOR_FILE,
    LEARNER_DIRECTORY,
    METADATA_FILE,
    MODULES_DIRECTORY,
    POLICY_FILE,
    POLICY_STACK_DIRECTORY,
    TF_LEARNER_DIRECTORY,
)

_STATE_FILES = {stem + suffix for stem in ("algorithm_state", "module_state", "state") for suffix in STATE_SUFFIXES}
_PICKLE_FILES = {CONSTRUCTOR_FILE, POLICY_FILE, *(name for name in _STATE_FILES if name.endswith(".pkl"))}
_NEWEST_CHECKPOINT_VERSION = (2, 1)
_ITERATION_KEY = "training_iteration"
_BUFFER_BYTES = 1 << 20


def verify_stock_files(directory: Location) -> None:
    """Check for missing files, and for truncated pickle and JSON files. Without checksums, bit flips can be missed.

    Raises:
        CorruptCheckpointError: A file is missing, truncated or malformed.
        UnsupportedCheckpointError: The checkpoint has a newer format.
    """
    names = directory.list_files()
    with attribute_errors_to_newer_format(directory):
        top_level_names = {name.partition("/")[0] for name in names}
        has_learner_files = top_level_names & {CONSTRUCTOR_FILE, posixpath.dirname(LEARNER_DIRECTORY)}
        if has_learner_files and not top_level_names & {POLICY_STACK_DIRECTORY, TF_LEARNER_DIRECTORY}:
            _require_learner_stack_files(directory, names)
        else:
            _require_policy_stack_files(directory, names)
    marker_files = (CONSTRUCTOR_FILE, POLICY_FILE, METADATA_FILE)
    rllib_directories = {
        "",
        *(posixpath.dirname(name) for name in names if posixpath.basename(name) in marker_files),
        *(
            posixpath.dirname(name)
            for name in names
            if name.startswith((LEARNER_DIRECTORY, f"{TF_LEARNER_DIRECTORY}/"))
        ),
    }
    for name in names:
        # A file with one of RLlib's names may be the user's own, in any format, unless it is among RLlib's files.
        if posixpath.dirname(name) not in rllib_directories:
            continue
        if posixpath.basename(name) in METADATA_FILES:
            with _translate_scan_errors(directory, name):
                json.loads((directory / name).read_bytes())
        elif posixpath.basename(name) in _PICKLE_FILES:
            for _ in _scan_pickle(directory, name):
                pass


@contextlib.contextmanager
def attribute_errors_to_newer_format(directory: Location) -> Iterator[None]:
    """Convert `CorruptCheckpointError` to `UnsupportedCheckpointError` if `directory` has a newer RLlib format.

    A newer format may rename files and keys, so their absence is not evidence of corruption.
    """
    try:
        yield
    except CorruptCheckpointError as error:
        version = _read_checkpoint_version(directory)
        if version <= _NEWEST_CHECKPOINT_VERSION:
            raise
        actual, supported = (".".join(map(str, numbers)) for numbers in (version, _NEWEST_CHECKPOINT_VERSION))
        raise UnsupportedCheckpointError(
            f"{directory} has RLlib's checkpoint_version {actual}, but this release reads versions up to {supported}. "
            "Upgrade rllib_restore_fix."
        ) from error


def read_stock_iteration(directory: Location) -> int | None:
    """Return `training_iteration` from the opcodes of the algorithm's state pickle, or None if it is not there."""
    if not (directory / ALGORITHM_FILE).exists():
        return None
    iteration, is_after_key = None, False
    # A repeated string is stored as a reference to its memo index.
    key_memo_indices: set[object] = set()
    memo_size = 0
    for opcode, argument in _scan_pickle(directory, ALGORITHM_FILE):
        if opcode == "MEMOIZE" or opcode.endswith("PUT"):
            if is_after_key:
                key_memo_indices.add(memo_size if opcode == "MEMOIZE" else argument)
            memo_size += 1
        elif opcode != "FRAME":
            is_reference = opcode.endswith("GET")
            if is_after_key:
                iteration = argument if isinstance(argument, int) and not is_reference else None
            is_after_key = argument in key_memo_indices if is_reference else argument == _ITERATION_KEY
    return iteration


def _require_learner_stack_files(directory: Location, names: list[str]) -> None:
    components = {posixpath.dirname(name) for name in names if name.endswith(CONSTRUCTOR_FILE)}
    components_with_state = {posixpath.dirname(name) for name in names if posixpath.basename(name) in _STATE_FILES}
    missing = sorted(({"", LEARNER_DIRECTORY, MODULES_DIRECTORY} | components) - components_with_state)
    if missing:
        raise CorruptCheckpointError(f"{directory}: the state file of {missing[0] or 'the algorithm'} is missing.")


def _require_policy_stack_files(directory: Location, names: list[str]) -> None:
    try:
        policy_ids = list(json.loads((directory / METADATA_FILE).read_bytes())["policy_ids"])
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        # The list is optional, and invalid JSON is reported with the other files.
        policy_ids = sorted({name.split("/")[1] for name in names if re.match(f"{POLICY_STACK_DIRECTORY}/.+/", name)})
    stems = {posixpath.splitext(name)[0] for name in names}
    for name in [ALGORITHM_FILE, *(f"{POLICY_STACK_DIRECTORY}/{policy_id}/{POLICY_FILE}" for policy_id in policy_ids)]:
        if posixpath.splitext(name)[0] not in stems:
            raise CorruptCheckpointError(f"{directory}: {name} is missing.")
    if not any(name.startswith((f"{POLICY_STACK_DIRECTORY}/", f"{TF_LEARNER_DIRECTORY}/")) for name in names):
        raise CorruptCheckpointError(f"{directory}: {POLICY_STACK_DIRECTORY}/ is missing.")


def _read_checkpoint_version(directory: Location) -> tuple[int, ...]:
    """Return RLlib's `checkpoint_version`, or () if no metadata file has a readable one."""
    for name in METADATA_FILES:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
            version = json.loads((directory / name).read_bytes())["checkpoint_version"]
            return tuple(map(int, str(version).split(".")))
    return ()


def _scan_pickle(directory: Location, name: str) -> Iterator[tuple[str, object]]:
    file = directory / name
    with _translate_scan_errors(directory, name), file.filesystem.open_input_file(file.path) as raw_stream:
        yield from iter_opcodes(io.BufferedReader(raw_stream, _BUFFER_BYTES), raw_stream.size())


@contextlib.contextmanager
def _translate_scan_errors(directory: Location, name: str) -> Iterator[None]:
    try:
        yield
    except UnsupportedFormat as error:
        raise UnsupportedCheckpointError(f"{directory}: {name} {error}, which this release cannot read.") from None
    except (ValueError, OverflowError, RecursionError):
        raise CorruptCheckpointError(f"{directory}: {name} is truncated or unreadable.") from None
