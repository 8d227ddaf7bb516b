"""File operations that the commit strategies share."""

import contextlib
import errno
import os
import posixpath
import shutil
from collections.abc import Collection, Iterable, Mapping
from pathlib import PurePosixPath

from rllib_restore_fix.errors import SaveError
from rllib_restore_fix.storage.fsync import sync_locations
from rllib_restore_fix.storage.location import Location
from rllib_restore_fix.storage.manifest import READ_BUFFER_BYTES, FileEntry
from rllib_restore_fix.storage.reserved_names import TEMPORARY, make_sibling_name
from rllib_restore_fix.storage.threads import IO_POOL, run_all

# What filesystems without a rename return. gcsfuse returns EMFILE for a directory with too many files.
_UNSUPPORTED_ERRNOS = {
    errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM, errno.EXDEV, errno.EINVAL, errno.EMFILE,
}  # fmt: skip


def is_unsupported_operation(error: Exception) -> bool:
    """Return whether `error`, from a rename or a copy, means that the filesystem lacks that operation."""
    return isinstance(error, NotImplementedError) or getattr(error, "errno", None) in _UNSUPPORTED_ERRNOS


def try_rename_directory(source: str | os.PathLike[str], destination: str | os.PathLike[str]) -> bool:
    """Rename a local directory, and return False if the filesystem does not support that."""
    try:
        os.rename(source, destination)
    except OSError as error:
        if is_unsupported_operation(error):
            return False
        raise
    return True


def copy_file(source: Location, destination: Location) -> None:
    """Copy `source` to `destination`, which may be on another filesystem."""
    with source.open() as reader, destination.create() as writer:
        shutil.copyfileobj(reader, writer, READ_BUFFER_BYTES)


def copy_within_filesystem(source: Location, destination: Location) -> None:
    """Copy `source` over `destination` on the same filesystem, without a download if the filesystem supports that."""
    destination.parent.create_directory()
    if destination.is_local:
        destination.delete()  # A write through a hard link would change other checkpoints.
    try:
        source.filesystem.copy_file(source.path, destination.path)
    except (OSError, NotImplementedError) as error:
        if not is_unsupported_operation(error):
            raise
        copy_file(source, destination)
    destination.clear_listing()


def move_file(source: Location, destination: Location) -> None:
    """Move `source` over `destination` on the same filesystem. Without a rename, it is copied and then deleted."""
    try:
        if source.is_local:
            os.replace(source.path, destination.path)
        else:
            source.filesystem.move(source.path, destination.path)
    except (OSError, NotImplementedError) as error:
        if not is_unsupported_operation(error):
            raise
        copy_within_filesystem(source, destination)
        sync_locations([destination, destination.parent])
        source.delete()
    destination.clear_listing()
    # `rename` does nothing if both paths are hard links to one file, as they are for a reused file.
    if source.is_local and os.path.exists(source.path) and os.path.samefile(source.path, destination.path):
        os.unlink(source.path)


def write_atomically(file: Location, content: bytes) -> None:
    """Replace `file` durably, so that a kill leaves either its previous content or `content`."""
    if file.is_object_store:
        with file.create() as stream:
            stream.write(content)
        return
    temporary = file.parent / make_sibling_name(TEMPORARY, file.name)
    try:
        with temporary.create() as stream:
            stream.write(content)
        sync_locations([temporary])
        move_file(temporary, file)
    except OSError:
        with contextlib.suppress(OSError):
            temporary.delete()
        raise
    sync_locations([file.parent])


def confirm_files(directory: Location, entries: Mapping[str, FileEntry]) -> None:
    """Raise `SaveError` unless each file of `entries` is in `directory` with its size."""
    sizes = directory.get_file_sizes(entries)
    for name, entry in entries.items():
        if name not in sizes:
            problem = "is missing"
        elif sizes[name] != entry.size:
            problem = f"has {sizes[name]:,} bytes, expected {entry.size:,}"
        else:
            continue
        raise SaveError(
            f"Could not confirm the save: {directory / name} {problem}, although the filesystem reported no error. "
            "Check the storage, and save again."
        )


def delete_files(directory: Location, names: Collection[str]) -> None:
    """Delete the files `names` from `directory`, and their parent directories below it that are then empty."""
    paths = [(directory / name).path for name in names if (directory / name).is_file()]
    run_all(IO_POOL, directory.filesystem.delete_file, paths)
    if paths:
        directory.clear_listing()
    for parent in sorted(get_parent_directories(names), reverse=True):
        (directory / parent).delete_if_empty()


def get_parent_directories(names: Iterable[str]) -> set[str]:
    """Return every ancestor of the relative paths `names`, except "."."""
    parents = set(map(posixpath.dirname, names))
    return {str(ancestor) for parent in parents for ancestor in PurePosixPath(parent, "file").parents} - {"."}
