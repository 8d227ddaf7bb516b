"""Flushes local files and directories to disk, so that they survive a power failure."""

import errno
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from rllib_restore_fix.storage.location import Location
from rllib_restore_fix.storage.threads import IO_POOL, run_all

_UNSUPPORTED_ERRNOS = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}


def sync_path(path: Path) -> None:
    """Call `fsync` on a file or directory, if that is supported. Windows and CIFS cannot sync a directory."""
    if sys.platform == "win32" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise
    finally:
        os.close(descriptor)


def sync_paths(paths: Iterable[Path]) -> None:
    """Sync `paths` concurrently."""
    run_all(IO_POOL, sync_path, paths)


def sync_locations(locations: Iterable[Location]) -> None:
    """Sync those of `locations` that are local. A remote write is durable once it has returned."""
    paths = [Path(location.path) for location in locations if location.is_local]
    if len(paths) == 1:
        sync_path(paths[0])
    else:
        sync_paths(paths)
