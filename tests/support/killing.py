"""Ends a forked process at a chosen line of a commit."""

import os
import sys
import threading
from pathlib import Path

from rllib_restore_fix.storage import commit

COMMIT_MODULES = {str(path) for path in Path(commit.__file__).parent.glob("*.py")}


def get_tree_state(directory):
    try:
        return {
            entry.name: get_tree_state(entry) if entry.is_dir() else (entry.inode(), entry.stat().st_size)
            for entry in list(os.scandir(directory))
        }
    except FileNotFoundError:  # Another thread is moving or deleting it.
        return None


def kill_at_line(root, kill_index, function, *arguments):
    """Call `function` in a child that exits, as if by SIGKILL, at a line of the commit package, on any thread.

    Kills at consecutive lines with the same files below `root` are equivalent, so `kill_index` counts only the first
    of those lines. Return whether the child was killed.
    """
    if pid := os.fork():
        exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert exit_code in (0, 9)
        return exit_code == 9
    states = []

    def trace_lines(frame, event, argument):
        if frame.f_code.co_filename not in COMMIT_MODULES:
            return None
        if event != "line":
            return trace_lines
        state = get_tree_state(root)
        if not states or state != states[-1]:
            states.append(state)
            if len(states) > kill_index:
                os._exit(9)
        return trace_lines

    try:
        threading.settrace(trace_lines)
        sys.settrace(trace_lines)
        function(*arguments)
        os._exit(0)
    finally:
        os._exit(1)
