"""A path on a local or remote filesystem, resolved from any form in which users pass one."""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
import stat
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from io import BufferedReader
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import pyarrow.fs

from rllib_restore_fix.errors import ConfigError
from rllib_restore_fix.redaction import redact_text
from rllib_restore_fix.storage.object_stores import CachedListing, get_upload_filesystem, is_object_store

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

LOCAL = pyarrow.fs.LocalFileSystem()
# "user:password@". The password may contain an unescaped "/", but "host:9000/a@b" is a port and a path.
_USER_INFO = re.compile(r"(?<=://)[^/:]*:(?!\d*/)[^@]*@(?:[^/]*@)?")


@dataclass(frozen=True, repr=False)
class Location:
    """A file or directory on a pyarrow filesystem. Locations are equal if their paths are."""

    filesystem: pyarrow.fs.FileSystem = field(compare=False)
    path: str
    listing: CachedListing | None = field(default=None, compare=False)
    """Shared by the locations that are derived from this one. See `cache_listing`."""

    @classmethod
    def resolve(cls, source: object, filesystem: pyarrow.fs.FileSystem | AbstractFileSystem | None = None) -> Location:
        """Return the location of `source`, with its path in the form that the filesystem uses in listings.

        Args:
            source: A path, a URI, a `Location`, a Ray `Checkpoint` or the result of `Algorithm.save`.
            filesystem: A pyarrow or fsspec filesystem. By default it is inferred from `source`.

        Raises:
            ConfigError: `source` has another type, is empty, or is a URI that pyarrow cannot open.
        """
        value: Any = getattr(source, "checkpoint", source)
        if hasattr(value, "filesystem"):
            value, filesystem = value.path, value.filesystem
        if not isinstance(value, str | os.PathLike) or not os.fspath(value):
            raise ConfigError(f"Expected a path, a URI or a Ray Checkpoint, but got {value!r}.")
        path = os.fspath(value)
        if filesystem is None and "://" in path:
            filesystem, path = _parse_uri(path)
        elif filesystem is not None and not isinstance(filesystem, pyarrow.fs.FileSystem):
            filesystem = pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(filesystem))
        path = _normalize_path(path, filesystem)
        if filesystem is None or isinstance(filesystem, pyarrow.fs.LocalFileSystem):
            return cls(LOCAL, Path(os.path.abspath(os.path.expanduser(path))).as_posix())
        return cls(filesystem, path.rstrip("/"))

    def __truediv__(self, name: str) -> Location:
        return Location(self.filesystem, posixpath.join(self.path, name), self.listing)

    def __str__(self) -> str:
        """Return the path for display, without credentials. Use `path` for access."""
        return self.path if self.is_local else redact_text(self.path)

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"

    @property
    def is_local(self) -> bool:
        """Whether the `os` module can access the path."""
        return isinstance(self.filesystem, pyarrow.fs.LocalFileSystem)

    @property
    def is_object_store(self) -> bool:
        """Whether the filesystem is S3, Google Cloud Storage or Azure Blob Storage."""
        return not self.is_local and is_object_store(self.filesystem)

    @property
    def name(self) -> str:
        """The last component of the path."""
        return posixpath.basename(self.path)

    @property
    def parent(self) -> Location:
        """The directory that contains this location."""
        return Location(self.filesystem, posixpath.dirname(self.path), self.listing)

    def cache_listing(self) -> Location:
        """Return this directory with, on an object store, one listing in place of a request for each query below it.

        The result sees only the changes that are made through it, so use it for the duration of one operation.
        """
        if not self.is_object_store:
            return self
        return Location(self.filesystem, self.path, CachedListing(self.filesystem, self.path))

    def clear_listing(self) -> None:
        """Discard the cached listing. Call it after a change that is made directly through `filesystem`."""
        if self.listing:
            self.listing.clear()

    def get_info(self) -> pyarrow.fs.FileInfo:
        """Return the type, size and modification time of this location."""
        entries = self.listing.get_entries(self.path) if self.listing else None
        if entries is None:
            return self.filesystem.get_file_info(self.path)
        return entries.get(self.path) or pyarrow.fs.FileInfo(self.path, pyarrow.fs.FileType.NotFound)

    def exists(self) -> bool:
        """Return whether a file or directory is at this location."""
        return bool(self.get_info().type != pyarrow.fs.FileType.NotFound)

    def is_directory(self) -> bool:
        """Return whether a directory is at this location."""
        return bool(self.get_info().type == pyarrow.fs.FileType.Directory)

    def is_file(self) -> bool:
        """Return whether a regular file is at this location."""
        return self.get_size() is not None

    def get_size(self) -> int | None:
        """Return the size of this file in bytes, or None if it is not a regular file."""
        try:
            if self.is_local:
                status = os.stat(self.path)
                return status.st_size if stat.S_ISREG(status.st_mode) else None
            info = self.get_info()
        except (FileNotFoundError, NotADirectoryError):
            return None
        return int(info.size or 0) if info.is_file else None

    def get_file_sizes(self, names: Collection[str]) -> dict[str, int]:
        """Return the size of each of the files `names` that exists below this directory."""
        # One listing replaces a request for each file. Listings can be stale, so a name that it lacks is requested.
        listed_sizes = self._list_remote_files() if len(names) > 1 and not self.is_local else {}
        sizes = {name: listed_sizes[name] if name in listed_sizes else (self / name).get_size() for name in names}
        return {name: size for name, size in sizes.items() if size is not None}

    def list_children(self) -> list[Location]:
        """Return the entries of this directory, sorted by name, or an empty list if it is not a directory."""
        return [self / name for name in sorted(entry.base_name for entry in self._list_entries(recursive=False))]

    def list_files(self) -> list[str]:
        """Return the sorted relative paths of all files below this directory."""
        if self.is_local:
            # Several times as fast as pyarrow, which also reads each file's size and timestamps.
            return sorted(_iter_local_files(self.path, "")) if os.path.isdir(self.path) else []
        return sorted(self._list_remote_files())

    def open(self) -> BufferedReader | pyarrow.NativeFile:
        """Open this file for sequential binary reading."""
        if self.is_local:
            return open(self.path, "rb")
        return self.filesystem.open_input_stream(self.path, compression=None)

    def read_bytes(self) -> bytes:
        """Return the content of this file."""
        with self.open() as stream:
            return bytes(stream.read())

    def create_directory(self) -> None:
        """Create this directory and its parents, unless it exists or the filesystem has no directories."""
        if not self.is_object_store:
            self.filesystem.create_dir(self.path)

    @contextlib.contextmanager
    def create(self) -> Iterator[pyarrow.NativeFile]:
        """Create the parent directories, and open this file for binary writing."""
        self.parent.create_directory()
        try:
            with get_upload_filesystem(self.filesystem).open_output_stream(self.path, compression=None) as stream:
                yield stream
        finally:
            self.clear_listing()

    def delete(self) -> None:
        """Delete this file, or this directory recursively, if it exists."""
        file_type = self.get_info().type
        if file_type == pyarrow.fs.FileType.NotFound:
            return
        if file_type == pyarrow.fs.FileType.Directory:
            self.filesystem.delete_dir(self.path)
        else:
            self.filesystem.delete_file(self.path)
        self.clear_listing()

    def delete_if_empty(self) -> None:
        """Delete this location if it is an empty directory."""
        if self.is_local:
            with contextlib.suppress(OSError):
                os.rmdir(self.path)
        elif self.is_directory() and not self.list_children():
            self.delete()

    def _list_entries(self, recursive: bool) -> list[pyarrow.fs.FileInfo]:
        if not self.is_directory():
            return []
        if self.listing and (entries := self.listing.get_entries(self.path)):
            prefix = f"{self.path}/"
            descendants = {path.removeprefix(prefix): info for path, info in entries.items() if path.startswith(prefix)}
            return [info for name, info in descendants.items() if recursive or "/" not in name]
        return list(self.filesystem.get_file_info(pyarrow.fs.FileSelector(self.path, recursive=recursive)))

    def _list_remote_files(self) -> dict[str, int]:
        prefix, entries = f"{self.path}/", [entry for entry in self._list_entries(recursive=True) if entry.is_file]
        if all(entry.path.startswith(prefix) for entry in entries):
            return {entry.path.removeprefix(prefix): entry.size or 0 for entry in entries}
        # The filesystem lists paths in another form than `self.path`, so only their last components are usable.
        sizes = {}
        for entry in self._list_entries(recursive=False):
            if entry.is_file:
                sizes[entry.base_name] = entry.size or 0
            else:
                nested_sizes = (self / entry.base_name)._list_remote_files()
                sizes |= {f"{entry.base_name}/{name}": size for name, size in nested_sizes.items()}
        return sizes


def _iter_local_files(directory: str, prefix: str) -> Iterator[str]:
    for entry in list(os.scandir(directory)):
        if entry.is_file():
            yield prefix + entry.name
        elif entry.is_dir():
            yield from _iter_local_files(entry.path, f"{prefix}{entry.name}/")


def _normalize_path(path: str, filesystem: pyarrow.fs.FileSystem | None) -> str:
    """Return `path` as fsspec normalizes it, and without credentials that `filesystem` would only echo in errors."""
    public_path = _USER_INFO.sub("", path)
    handler = getattr(filesystem, "handler", None)
    if not isinstance(handler, pyarrow.fs.FSSpecHandler):
        return public_path
    normalized = str(handler.fs._strip_protocol(public_path))
    # A filesystem that takes complete URLs, as for HTTP, authenticates with them.
    return str(handler.fs._strip_protocol(path)) if "://" in normalized else normalized


def _parse_uri(uri: str) -> tuple[pyarrow.fs.FileSystem | None, str]:
    public_uri = _USER_INFO.sub("", uri)
    if uri.startswith("file://"):
        # pyarrow rejects unescaped spaces and non-ASCII characters.
        return None, unquote(public_uri.removeprefix("file://"))
    try:
        filesystem, path = pyarrow.fs.FileSystem.from_uri(uri)
    except (OSError, ValueError) as error:
        reason = str(error).replace(uri, public_uri)
    else:
        return filesystem, path
    # Outside the handler, so that pyarrow's error, which quotes the URI, is not chained.
    raise ConfigError(f"Cannot open {public_uri}: {reason}. Pass a plain path with filesystem=.")


def get_safe_cause(error: BaseException) -> BaseException | None:
    """Return `error` for use in `raise ... from`, or None if it or an error in its chain contains credentials."""
    current: BaseException | None = error
    visited_ids = set()
    while current is not None and id(current) not in visited_ids:
        visited_ids.add(id(current))
        if redact_text(str(current)) != str(current):
            return None
        current = current.__cause__ or current.__context__
    return error


def read_directory(directory: Path) -> dict[str, bytes]:
    """Return the content of each file below a small directory, by relative path, for transfer to another node."""
    return {name: (directory / name).read_bytes() for name in Location.resolve(directory).list_files()}


def write_directory(directory: Path, files: dict[str, bytes]) -> None:
    """Write `files`, as returned by `read_directory`, below `directory`."""
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
