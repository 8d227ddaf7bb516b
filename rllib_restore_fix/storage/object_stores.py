"""What is particular to object stores such as S3, where every operation is a slow request."""

import functools
import pickle
import re
import threading

import pyarrow.fs

_TYPE_NAMES = re.compile(r"\b(s3a?|gcs|gs|abfs|az)\b")
_DELAYED_OPEN = "allow_delayed_open"


def is_object_store(filesystem: pyarrow.fs.FileSystem) -> bool:
    """Return whether `filesystem` has atomic writes, server-side copies, checksums of its own and no directories."""
    while isinstance(filesystem, pyarrow.fs.SubTreeFileSystem):
        filesystem = filesystem.base_fs
    return bool(_TYPE_NAMES.search(filesystem.type_name))


def get_upload_filesystem(filesystem: pyarrow.fs.FileSystem) -> pyarrow.fs.FileSystem:
    """Return an equivalent of `filesystem` that uploads a small file to S3 in one request instead of three."""
    return _enable_delayed_open(pickle.dumps(filesystem)) if filesystem.type_name == "s3" else filesystem


@functools.lru_cache(maxsize=8)
def _enable_delayed_open(pickled_filesystem: bytes) -> pyarrow.fs.FileSystem:
    filesystem = pickle.loads(pickled_filesystem)
    build, (options, *_) = filesystem.__reduce__()
    # Older versions of pyarrow lack the option.
    is_supported = isinstance(options, dict) and _DELAYED_OPEN in options
    return build(options | {_DELAYED_OPEN: True}) if is_supported else filesystem


class CachedListing:
    """Answers queries about the entries below the directory `root` from one recursive listing, until `clear`."""

    def __init__(self, filesystem: pyarrow.fs.FileSystem, root: str) -> None:
        self._filesystem, self._root = filesystem, root
        self._entries: dict[str, pyarrow.fs.FileInfo] | None = None
        self._lock = threading.Lock()

    def clear(self) -> None:
        """Make the next query request a new listing."""
        with self._lock:
            self._entries = None

    def get_entries(self, path: str) -> dict[str, pyarrow.fs.FileInfo] | None:
        """Return `root` and all entries below it by path, or None if the listing cannot answer for `path`."""
        prefix = f"{self._root}/"
        if path != self._root and not path.startswith(prefix):
            return None
        with self._lock:
            if self._entries is None:
                selector = pyarrow.fs.FileSelector(self._root, allow_not_found=True, recursive=True)
                listed = {entry.path.rstrip("/"): entry for entry in self._filesystem.get_file_info(selector)}
                if not all(f"{listed_path}/".startswith(prefix) for listed_path in listed):
                    return None  # The filesystem lists paths in another form than `root`.
                self._entries = _add_directories(listed, self._root)
            return self._entries


def _add_directories(entries: dict[str, pyarrow.fs.FileInfo], root: str) -> dict[str, pyarrow.fs.FileInfo]:
    for path in list(entries):
        while len(path) > len(root) and (path := path.rpartition("/")[0]) not in entries:
            entries[path] = pyarrow.fs.FileInfo(path, pyarrow.fs.FileType.Directory)
    return entries
