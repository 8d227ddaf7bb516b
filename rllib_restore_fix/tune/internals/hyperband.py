"""Makes the brackets of HyperBand and BOHB consistent with the checkpoints that their trials resume from."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ray.tune.experiment import Trial
from ray.tune.schedulers import HyperBandForBOHB, HyperBandScheduler
from ray.tune.utils import flatten_dict

from rllib_restore_fix.tune.internals.session import Session
from rllib_restore_fix.tune.internals.trials import get_checkpoint_result, get_final_result

if TYPE_CHECKING:
    from ray.tune.schedulers.hyperband import _Bracket


def reconcile_brackets(session: Session, scheduler: HyperBandScheduler) -> None:
    """Put exactly the unfinished trials into their brackets, each paused if its checkpoint is at the milestone.

    A bracket's last result for a trial can be newer than the trial's checkpoint. The bracket would then be halved
    while the trial is pending, for which Tune raises, and a kill during a halving leaves the promoted trials paused.
    """
    for band in scheduler._hyperbands:
        for index, bracket in enumerate(band):
            if bracket is not None and not bracket.current_trials():
                _undo_empty_halvings(scheduler, bracket, index)
    for trial in session.controller.get_trials():
        if trial not in scheduler._trial_info:
            continue
        bracket = scheduler._trial_info[trial][0]
        # Tune never resets this flag. While it is set, the end of a trial does not make Tune process the bracket.
        bracket.is_being_processed = False
        if trial.is_finished():
            bracket.cleanup_trial(trial)
            continue
        bracket._live_trials[trial] = flatten_dict(get_checkpoint_result(trial)) or None
        if not bracket.continue_trial(trial):
            bracket.trials_to_unpause.discard(trial)
            session.controller._set_trial_status(trial, Trial.PAUSED)
        elif trial.status == Trial.PAUSED and trial not in bracket.trials_to_unpause:
            scheduler._unpause_trial(session.controller, trial)
            bracket.trials_to_unpause.add(trial)


def advance_stalled_brackets(session: Session, scheduler: HyperBandScheduler) -> None:
    """Halve each bracket whose trials are all paused at or past its milestone, as no further result would do so."""
    if isinstance(scheduler, HyperBandForBOHB):
        return  # Its brackets wait until they are full, and `choose_trial_to_run` advances the stalled ones.
    for bracket in _iter_brackets(scheduler):
        trials = bracket.current_trials()
        if trials and all(trial.status == Trial.PAUSED and not bracket.continue_trial(trial) for trial in trials):
            scheduler._process_bracket(session.controller._wrapped(), bracket)


def _undo_empty_halvings(scheduler: HyperBandScheduler, bracket: _Bracket, index_in_band: int) -> None:
    """Move `bracket` back to the first milestone that none of its trials has passed, if any of them is extended.

    Tune halves a bracket when its last trial ends, so extended trials would skip a round of elimination.
    """
    if all(trial.is_finished() for trial in bracket._all_trials):
        return
    results = (get_final_result(trial) or {} for trial in bracket._all_trials)
    reached_time = max(result.get(scheduler._time_attr, 0) for result in results)
    is_descending = isinstance(scheduler, HyperBandForBOHB)
    rewound = scheduler._create_bracket(scheduler._s_max_1 - 1 - index_in_band if is_descending else index_in_band)
    while rewound._halves > bracket._halves and rewound._cumul_r < reached_time:
        rewound.successive_halving(scheduler.metric, scheduler._metric_op)
    for name in ("_halves", "_n", "_r", "_cumul_r"):
        setattr(bracket, name, getattr(rewound, name))


def _iter_brackets(scheduler: HyperBandScheduler) -> Iterator[_Bracket]:
    return (bracket for band in scheduler._hyperbands for bracket in band if bracket is not None)
