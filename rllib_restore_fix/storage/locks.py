"""Advisory locks on directories, which exclude other processes and leave no lock file."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from rllib_restore_fix.errors import SaveError


@contextlib.contextmanager
def lock_directory(directory: Path, activity: str) -> Iterator[bool]:
    """Hold an exclusive lock on the inode of `directory`, until the block or the process ends.

    Yields whether the lock is held. On a filesystem without locks, the block runs unlocked.

    Args:
        directory: An existing directory. The lock follows it through a rename.
        activity: What the holder of the lock does, such as "saving to runs/a", for the error message.

    Raises:
        SaveError: Another process holds the lock.
        FileNotFoundError: `directory` does not exist, or was renamed or replaced before the lock was acquired.
    """
    is_locked = False
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            descriptor = os.open(directory, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise make_locked_error(activity) from None
            except OSError:
                pass  # Some network filesystems have no locks.
            else:
                # Closing does not release the lock while a forked child has a copy of the descriptor.
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
                if not os.path.samestat(os.fstat(descriptor), os.stat(directory)):
                    raise FileNotFoundError(errno.ENOENT, "The directory was replaced", str(directory))
                is_locked = True
        yield is_locked


def make_locked_error(activity: str) -> SaveError:
    """Return the error for a directory in which another process is performing `activity`."""
    return SaveError(f"Another process is {activity}. Wait for it, or use another directory.")
