"""Small checkpoints that are written through only the storage layer."""

from rllib_restore_fix.formats.discovery import find_checkpoint, is_checkpoint
from rllib_restore_fix.storage.commit import commit_checkpoint
from rllib_restore_fix.storage.location import Location

OLD = {"full_state/a.zst": b"old a", "state.pkl": b"old state", "gone/only_old": b"x"}
NEW = {"full_state/a.zst": b"new a", "state.pkl": b"new state!", "deep/er/only_new": b"y"}


def save(path, files, **info):
    target = Location.resolve(path)
    with commit_checkpoint(target, is_checkpoint(target)) as staged:
        for name, content in files.items():
            (staged.directory / name).parent.mkdir(parents=True, exist_ok=True)
            (staged.directory / name).write_bytes(content)
        staged.owned_files = set(files)
        staged.info = info


def load(path):
    checkpoint = find_checkpoint(path)
    with checkpoint.open_local_directory() as directory:
        return {name: (directory / name).read_bytes() for name in checkpoint.list_files()}
