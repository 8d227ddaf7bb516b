"""Detects which of RLlib's checkpoint layouts a path has, from file names alone."""

import re
from typing import NamedTuple

from rllib_restore_fix.errors import RestoreError
from rllib_restore_fix.storage.location import Location
from rllib_restore_fix.storage.rllib_paths import ALGORITHM_FILE, CONSTRUCTOR_FILE, METADATA_FILE

METADATA_FILES = (METADATA_FILE, "metadata.json")
PIPELINES = ("env_to_module", "module_to_env")
RUNNER_DIRECTORIES = ("env_runner", "", "eval_env_runner")
"""The directories that can contain the pipelines. Without a local runner, they are in the algorithm's directory."""
STATE_SUFFIXES = (".pkl", ".msgpack", ".msgpck", ".pt")

# The values of `Layout.kind`. `inspect --json` prints them, and safetensors exports store them.
LEARNER_ALGORITHM, POLICY_ALGORITHM = "algorithm on the Learner stack", "algorithm on the Policy stack"
SINGLE_FILE, POLICY, RL_MODULE = "single file of Ray 1", "single Policy", "RLModule"
SAVER_BUNDLE, SAVED_MODEL = "TensorFlow Saver bundle", "TensorFlow SavedModel"
TORCH_MODEL, SAFETENSORS = "torch model", "safetensors"
# Entries that identify the layout of their directory. The first matching pattern takes precedence.
_DIRECTORY_PATTERNS = {
    r"learner_group": LEARNER_ALGORITHM,
    r"algorithm_state\.(pkl|msgpa?ck)": POLICY_ALGORITHM,
    r"policy_state\.(pkl|msgpa?ck)": POLICY,
    r"module_state\.(pkl|msgpack|pt)": RL_MODULE,
    r"saved_model\.pb": SAVED_MODEL,
}
# Files that a path can refer to directly. Group 1 is the file name or prefix that is passed to the reader.
_FILE_PATTERNS = {
    r"(checkpoint-\d+)(?:\.tune_metadata)?": SINGLE_FILE,
    r"(.+)\.(?:index|meta|data-\d+-of-\d+)": SAVER_BUNDLE,
    r"(.+\.pth?)": TORCH_MODEL,
    r"(.+\.safetensors)": SAFETENSORS,
}


class Layout(NamedTuple):
    """The type of a checkpoint, and the location of its files."""

    kind: str
    directory: Location
    name: str = ""
    """The file name or prefix inside `directory`, for the layouts that have one."""


def normalize_separators(name: str) -> str:
    """Replace backslashes, which remain in file names when an archive created on Windows is extracted."""
    return name.replace("\\", "/")


def detect_layout(location: Location, names: list[str] | None = None) -> Layout | None:
    """Return the layout of the file or directory at `location`, or None if it has no known layout.

    Args:
        location: A directory, a file, or the prefix of a TensorFlow tensor bundle.
        names: The files below `location`, if a manifest lists them.

    Raises:
        RestoreError: The directory contains several single-file checkpoints.
    """
    if not location.is_directory():
        name = location.name if location.exists() else f"{location.name}.index"
        return _detect_file_layout(location.parent, [name]) if (location.parent / name).exists() else None
    names = names or [child.name for child in location.list_children()]
    top_level_names = [normalize_separators(name).partition("/")[0] for name in names]
    for pattern, kind in _DIRECTORY_PATTERNS.items():
        if any(re.fullmatch(pattern, name) for name in top_level_names):
            return Layout(kind, location, "variables/variables" if kind == SAVED_MODEL else "")
    return _detect_file_layout(location, top_level_names)


def _detect_file_layout(directory: Location, names: list[str]) -> Layout | None:
    for pattern, kind in _FILE_PATTERNS.items():
        matches = sorted({match[1] for name in names if (match := re.fullmatch(pattern, name))})
        if len(matches) > 1:
            raise RestoreError(f"{directory} contains several checkpoints. Specify one of: {', '.join(matches)}.")
        if matches:
            return Layout(kind, directory, matches[0])
    return None


def is_single_file_directory(directory: Location) -> bool:
    """Return whether `directory` is `checkpoint_N` and contains `checkpoint-N`, as Tune wrote until Ray 2.1."""
    match = re.fullmatch(r"checkpoint_(\d+)", directory.name)
    return bool(match and (directory / f"checkpoint-{int(match[1])}").exists())


def is_component_directory(directory: Location) -> bool:
    """Return whether `directory` is the checkpoint of a Learner, a runner or a connector, with its state file."""
    return any((directory / f"state{suffix}").exists() for suffix in STATE_SUFFIXES)


def is_stock_checkpoint(directory: Location) -> bool:
    """Return whether `directory` contains any top-level entry of a checkpoint of Ray 2."""
    names = (ALGORITHM_FILE, "algorithm_state.msgpack", "learner_group", CONSTRUCTOR_FILE, METADATA_FILE)
    return any((directory / name).exists() for name in names)
