"""Access to a checkpoint's files, each parsed according to its format."""

import contextlib
import functools
import json
import posixpath
from typing import Any

from rllib_restore_fix.errors import CorruptCheckpointError
from rllib_restore_fix.formats.layouts import METADATA_FILES, STATE_SUFFIXES, normalize_separators
from rllib_restore_fix.formats.parsers import object_stubs, plain_data, tensor_bundle
from rllib_restore_fix.formats.parsers.limits import require_size, translate_parse_errors
from rllib_restore_fix.storage.location import Location
from rllib_restore_fix.storage.stored_checkpoint import StoredCheckpoint


class MissingFileError(CorruptCheckpointError):
    """The file `name` does not exist, and no manifest lists it."""

    name = ""


class CheckpointFiles:
    """The files of `checkpoint`, by name relative to `directory`."""

    def __init__(self, directory: Location, checkpoint: StoredCheckpoint) -> None:
        self.directory, self._checkpoint = directory, checkpoint

    @functools.cached_property
    def _stored_names(self) -> dict[str, str]:
        # Do not list the parent of a single-file checkpoint, which may be arbitrarily large.
        if not self._checkpoint.location.is_directory():
            return {}
        return {normalize_separators(name): name for name in self._checkpoint.list_files()}

    def _get_file(self, name: str) -> Location:
        stored_name = self._stored_names.get(name)
        return self._checkpoint.locate_file(stored_name) if stored_name else self.directory / name

    def _make_missing_file_error(self, name: str) -> MissingFileError:
        error = MissingFileError(f"{self.directory}: {name} is missing.")
        error.name = name
        return error

    def has_file(self, name: str) -> bool:
        """Return whether the file `name` exists, or should exist according to the manifest."""
        return name in self._stored_names or self._get_file(name).exists()

    def list_directories(self, parent: str) -> list[str]:
        """Return the sorted names of the non-empty directories directly inside `parent`."""
        prefix = posixpath.join(parent, "")
        relative_names = [name.removeprefix(prefix) for name in self._stored_names if name.startswith(prefix)]
        return sorted({name.partition("/")[0] for name in relative_names if "/" in name})

    def read_file(self, name: str) -> bytes:
        """Return the content of the file `name`. Raises `RestoreError` if it is corrupt or over the size limit."""
        stored_name = self._stored_names.get(name)
        file = self._checkpoint.fetch_file(stored_name) if stored_name else self.directory / name
        if not file.exists():
            raise self._make_missing_file_error(name)
        with translate_parse_errors(self._get_file(name)):
            require_size(file.get_info().size)
            return file.read_bytes()

    def load_file(self, name: str) -> Any:
        """Parse the JSON, msgpack, pickle or torch file `name`, with stubs in place of objects."""
        content = self.read_file(name)
        with translate_parse_errors(self._get_file(name)):
            if name.endswith(".json"):
                return plain_data.enforce_limits(json.loads(content))
            if name.endswith((".msgpack", ".msgpck")):
                return plain_data.load_msgpack(content)
            # Some Ray versions give a plain pickle the suffix .pt, so check the zip signature instead.
            if content.startswith(b"PK"):
                return object_stubs.load_torch_archive(content)
            return object_stubs.load_pickle(content)

    def load_tensor_bundle(self, prefix: str) -> tensor_bundle.TensorBundle:
        """Parse the files of the TensorFlow tensor bundle at `prefix`."""
        with translate_parse_errors(self.directory / prefix):
            return tensor_bundle.read_bundle(self.read_file, prefix)

    def find_state_file(self, directory: str, stem: str) -> str | None:
        """Return the name of the file in `directory` that has `stem` and any state suffix, or None."""
        return next(
            filter(self.has_file, (posixpath.join(directory, stem + suffix) for suffix in STATE_SUFFIXES)), None
        )

    def require_state_file(self, directory: str, stem: str) -> str:
        """Like `find_state_file`, but raise `MissingFileError` if there is none."""
        if name := self.find_state_file(directory, stem):
            return name
        raise self._make_missing_file_error(posixpath.join(directory, f"{stem}.pkl"))

    def load_state(self, directory: str, stem: str) -> Any:
        """Parse the file in `directory` that has `stem` and any state suffix."""
        return self.load_file(self.require_state_file(directory, stem))

    def read_ray_version(self) -> str | None:
        """Return the Ray version in the metadata, if any. Its paths are ignored, as they refer to another machine."""
        for name in filter(self.has_file, METADATA_FILES):
            metadata = self.load_file(name)
            with contextlib.suppress(KeyError, TypeError):
                return str(metadata["ray_version"])
        return None
