"""Replaces a checkpoint so that a kill at any instant leaves either the old checkpoint or the new one.

`transaction` runs the steps that every commit shares, and delegates the rest to a `CommitStrategy`.
"""

from rllib_restore_fix.storage.commit.deletion import delete_checkpoint
from rllib_restore_fix.storage.commit.files import copy_file, write_atomically
from rllib_restore_fix.storage.commit.incomplete import is_unfinished_upload
from rllib_restore_fix.storage.commit.transaction import commit_checkpoint

__all__ = ["commit_checkpoint", "copy_file", "delete_checkpoint", "is_unfinished_upload", "write_atomically"]
