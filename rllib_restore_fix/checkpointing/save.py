"""Runs one save, from the staging directory to the committed checkpoint, whichever method started it."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ray.rllib.algorithms.algorithm import Algorithm

from rllib_restore_fix.checkpointing.capture import write_full_state
from rllib_restore_fix.errors import RestoreError, SaveError
from rllib_restore_fix.formats.discovery import is_checkpoint
from rllib_restore_fix.state.common.rng import RngState, apply_rng_state, preserve_rng_state
from rllib_restore_fix.state.core.run_context import RunMetadata, SaveCache
from rllib_restore_fix.state.core.stack import get_stack
from rllib_restore_fix.storage.commit import commit_checkpoint
from rllib_restore_fix.storage.location import Location
from rllib_restore_fix.storage.parity import CorruptReusedFileError
from rllib_restore_fix.storage.staging import StagedCheckpoint


@dataclass
class SaveSession:
    """One save in progress, shared by the algorithm's save methods and by overrides of them."""

    algorithm: Algorithm
    metadata: RunMetadata
    save_cache: SaveCache
    staged: StagedCheckpoint
    initial_rng_state: RngState
    """The RNG state when the save began. It is the one that is saved, even if an override draws random numbers."""
    options: Mapping[str, Any] | None
    """The arguments of `save_to_path`, if the save began there."""

    def write_state(self, options: Mapping[str, Any]) -> None:
        """Write RLlib's files, the full state and the manifest. `options` are the arguments of `save_to_path`."""
        algorithm, staged = self.algorithm, self.staged
        user_files = set(staged.list_files())
        apply_rng_state(self.initial_rng_state)
        write_rllib_files = functools.partial(
            get_stack(algorithm.config).write_rllib_files, algorithm, staged.directory, **options
        )
        if options.get("state"):
            # A state that the caller provides is saved unchanged, and is restored like a stock checkpoint.
            write_rllib_files()
        else:
            staged.info = write_full_state(algorithm, self.metadata, self.save_cache, staged, write_rllib_files)
        staged.owned_files = {*staged.list_files(), *staged.reused_files} - user_files
        # An override may copy or upload the directory as soon as its call to `super()` returns.
        staged.write_manifest()


def run_save(
    algorithm: Algorithm,
    metadata: RunMetadata,
    save_cache: SaveCache,
    target: Location,
    options: Mapping[str, Any] | None,
    write: Callable[[SaveSession], None],
) -> None:
    """Call `write` with a session that has a new staging directory, and commit that to `target`.

    Raises:
        SaveError: The save failed. A checkpoint that was already at `target` is still valid.
    """
    try:
        get_stack(algorithm.config).wait_until_idle(algorithm)
        while True:
            listed_target = target.cache_listing()
            # Each repetition has one reusable file fewer.
            with (
                contextlib.suppress(CorruptReusedFileError),
                preserve_rng_state() as rng_state,
            ):
                with commit_checkpoint(
                    listed_target, is_checkpoint(listed_target), save_cache.reusable_files
                ) as staged:
                    write(SaveSession(algorithm, metadata, save_cache, staged, rng_state, options))
                return
    except SaveError:
        raise
    except RestoreError as error:
        raise SaveError(f"Could not save to {target}: {error}\nA checkpoint that was there is still valid.") from error
