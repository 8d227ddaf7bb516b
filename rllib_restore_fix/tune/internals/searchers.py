"""Saves and restores a session's searcher, and advances it past the trials that already exist."""

from __future__ import annotations

import copy
import itertools
import logging
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from ray.tune.experiment import Trial
from ray.tune.search import BasicVariantGenerator, SearchGenerator

from rllib_restore_fix.console import sanitize_text, suppress_log_warnings
from rllib_restore_fix.errors import describe_error
from rllib_restore_fix.tune.internals.session import Session

logger = logging.getLogger("rllib_restore_fix")
_SESSION_NAME = "journal"  # Part of the stored file names.


class UnlistedTrial(NamedTuple):
    """A trial that has a directory with checkpoints, but is in no snapshot."""

    directory_name: str
    trial_id: str
    config: dict[str, Any]


def capture_searcher_state(session: Session) -> dict[str, bytes]:
    """Return the files in which Tune stores the state of the searcher and the callbacks, by name."""
    with tempfile.TemporaryDirectory() as directory:
        session.controller.search_alg.save_to_dir(directory, session_str=_SESSION_NAME)
        session.controller._callbacks.save_to_dir(directory, session_str=_SESSION_NAME)
        return {file.name: file.read_bytes() for file in Path(directory).iterdir() if file.is_file()}


def restore_searcher_state(session: Session, files: dict[str, bytes], trials: list[Trial]) -> bool:
    """Apply a result of `capture_searcher_state`, and return whether a searcher's state was loaded.

    Args:
        session: The running session.
        files: The captured files.
        trials: The trials that were stored with them, with their stored statuses.
    """
    with tempfile.TemporaryDirectory() as directory:
        for name, content in files.items():
            Path(directory, name).write_bytes(content)
        try:
            if session.controller._callbacks.can_restore(directory):
                session.controller._callbacks.restore_from_dir(directory)
        except Exception as error:
            _log_skipped_state("the callbacks'", error)
        return _load_searcher(session, directory, trials)


def restore_trial_filter(session: Session) -> None:
    """Load the searcher again after a stock resume, which Tune carries out before the session adds its filter."""
    if session.trial_filter and session.has_loaded_snapshot:
        _load_searcher(session, str(session.staging_directory), session.trials)


def complete_finished_trials(session: Session, active_ids: set[str]) -> None:
    """Report the end of each finished or replaced trial that the restored searcher still waits for.

    Args:
        session: The running session, with all saved trials.
        active_ids: The trials that had not ended when the searcher was saved.
    """
    ignores_repetition = isinstance(session.controller.search_alg, BasicVariantGenerator | SearchGenerator)
    for trial in session.trials:
        if trial.is_finished() and (ignores_repetition or trial.trial_id in active_ids):
            session.notify_searcher_of_end(trial)
    open_ids = session.trial_filter.open_trial_ids if session.trial_filter else active_ids
    for trial_id in sorted(open_ids - {trial.trial_id for trial in session.trials}):
        session.controller.search_alg.on_trial_complete(trial_id, error=True)


def _load_searcher(session: Session, directory: str, trials: list[Trial]) -> bool:
    _restore_library_globals(session)
    trial_filter = session.trial_filter
    wrappers = [trial_filter, *session.searchers[:-1]] if trial_filter else []
    initial_states = [copy.deepcopy(wrapper.get_state()) for wrapper in wrappers]
    try:
        if not session.controller.search_alg.has_checkpoint(directory):
            return False
        with suppress_log_warnings():  # Tune warns if the state has no entry for the filter.
            session.controller.search_alg.restore_from_dir(directory)
    except Exception as error:
        _log_skipped_state("the searcher's", error)
        # Tune restores the wrappers first. They must not wait for trials that the searcher does not know.
        for wrapper, state in zip(wrappers, initial_states, strict=True):
            wrapper.set_state(state)
        return False
    if isinstance(generator := session.controller.search_alg, BasicVariantGenerator):
        # Older Ray versions append the restored iterators to the new ones, which would generate every trial again.
        generator._trial_generator = itertools.chain(*generator._iterators)  # type: ignore[assignment]
    if trial_filter and not trial_filter.is_restored:
        unfinished_ids = {trial.trial_id for trial in trials if not trial.is_finished()}
        trial_filter.open_trial_ids = unfinished_ids | set(getattr(trial_filter.searcher, "live_trials", ()))
    return True


def _restore_library_globals(session: Session) -> None:
    """Repeat the side effect of building a `ZOOptSearch`'s space, which stores each precision in a module global."""
    module = sys.modules.get("ray.tune.search.zoopt.zoopt_search")
    for searcher in session.searchers:
        if module and isinstance(searcher, module.ZOOptSearch) and searcher._dim_dict:
            module.zoopt.Dimension2(list(searcher._dim_dict.values()))


def _log_skipped_state(owner: str, error: Exception) -> None:
    logger.warning("Skipped %s state, which cannot be loaded: %s", owner, sanitize_text(describe_error(error)))


def get_search_space(session: Session) -> dict[str, Any]:
    """Return the `param_space` from which the searcher generates trials, or an empty dict if it has none."""
    searcher = session.controller.search_alg
    if isinstance(searcher, BasicVariantGenerator):
        specs = [iterator.unresolved_spec for iterator in searcher._iterators]
    else:
        specs = [searcher._experiment.spec] if getattr(searcher, "_experiment", None) else []
    return specs[0]["config"] if specs else {}


def recover_missing_trials(session: Session, unlisted: list[UnlistedTrial], uncounted: list[Trial]) -> list[Trial]:
    """Create the `unlisted` trials, and advance the searcher so that it does not generate them again.

    Args:
        session: The running session.
        unlisted: The trials that were found only as directories.
        uncounted: Other existing trials that the searcher's state does not account for.

    Returns:
        The unlisted trials, followed by the trials that the searcher generated to fill gaps in their numbering.
    """
    searcher, spec = session.controller.search_alg, session.experiments[0].spec
    trials = []
    for directory_name, trial_id, config in unlisted:
        options = {key: spec[key] for key in ("checkpoint_config", "max_failures", "log_to_file")}
        trial = Trial(spec["run"], config=config, trial_id=trial_id, stopping_criterion=spec["stop"], **options)
        trial.relative_logdir = directory_name  # type: ignore[assignment]
        trial.storage = session.create_trial_storage(directory_name, -1)
        trials.append(trial)
    if isinstance(searcher, SearchGenerator):
        searcher._counter += len(unlisted) + len(uncounted)
    if not isinstance(searcher, BasicVariantGenerator):
        return trials
    suffixes = (trial.trial_id.rpartition("_")[2] for trial in [*trials, *uncounted])
    existing_numbers = {int(suffix) for suffix in suffixes if suffix.isdigit()}
    concurrency_limit, searcher.max_concurrent = searcher.max_concurrent, 0
    while existing_numbers and sum(iterator.counter for iterator in searcher._iterators) <= max(existing_numbers):
        generated = searcher.next_trial()
        if not generated:
            break
        searcher.on_trial_complete(generated.trial_id)
        if int(generated.trial_id.rpartition("_")[2]) not in existing_numbers:
            if session.controller._placeholder_resolvers:
                generated.resolve_config_placeholders(session.controller._placeholder_resolvers)
            session.attach_trial(generated)
            trials.append(generated)
    searcher.max_concurrent = concurrency_limit
    return trials


def resume_generating_trials(session: Session) -> None:
    """Undo the effect of `Stopper.stop_all` or a time budget on the searcher. An exhausted one finishes again."""
    searcher = session.controller.search_alg
    if isinstance(searcher, SearchGenerator) or (
        isinstance(searcher, BasicVariantGenerator) and get_search_space(session)
    ):
        searcher._finished = False


def stop_generating_trials(session: Session) -> None:
    """Mark the searcher as finished."""
    session.controller.search_alg.set_finished()
