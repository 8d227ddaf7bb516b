import pytest
from ray.tune.experiment import Trial
from ray.tune.schedulers import HyperBandScheduler
from support.stub_trials import add_checkpoint, make_result, make_session, make_trial

from rllib_restore_fix.tune.internals.schedulers import (
    add_trial_to_scheduler,
    advance_stalled_scheduler,
    reconcile_scheduler,
)


@pytest.fixture
def session():
    """Has four trials in a bracket for six, with the milestones 2, 4 and 8. Each trial's score is its index."""
    scheduler = HyperBandScheduler("training_iteration", "score", "max", max_t=8, reduction_factor=2)
    session = make_session(scheduler, [make_trial(str(index), Trial.RUNNING) for index in range(4)])
    for trial in [*(make_trial(f"earlier_bracket_{index}") for index in range(8)), *session.trials]:
        scheduler.on_trial_add(session.controller, trial)
    for bracket in scheduler._hyperbands[0][:2]:
        bracket._live_trials.clear()
    assert get_bracket(session).current_trials() == session.trials
    return session


def get_bracket(session):
    return session.scheduler._trial_info[session.trials[0]][0]


def save_result(trial, iteration):
    add_checkpoint(trial, make_result(iteration, int(trial.trial_id)))


def report_result(session, trial, iteration):
    return session.scheduler.on_trial_result(session.controller, trial, make_result(iteration, int(trial.trial_id)))


def restore_session(session):
    for trial in session.trials:
        if trial.status == Trial.RUNNING:
            trial.set_status(Trial.PENDING)
    reconcile_scheduler(session)
    advance_stalled_scheduler(session)


def get_statuses(session):
    return [trial.status for trial in session.trials]


def test_bracket_waits_for_a_trial_whose_milestone_was_reported_but_not_saved(session):
    for trial, checkpoint_iteration in zip(session.trials, (1, 2, 2, 1), strict=True):
        save_result(trial, checkpoint_iteration)
    for trial in session.trials[:3]:
        report_result(session, trial, 2)
    restore_session(session)
    assert get_statuses(session) == [Trial.PENDING, Trial.PAUSED, Trial.PAUSED, Trial.PENDING]
    session.trials[3].set_status(Trial.RUNNING)
    assert report_result(session, session.trials[3], 2) == session.scheduler.PAUSE


def test_promoted_trials_are_unpaused_after_a_kill_during_a_halving(session):
    for trial in session.trials:
        save_result(trial, 2)
        get_bracket(session).update_trial_stats(trial, trial.last_result)
        trial.set_status(Trial.PAUSED)
    promoted, eliminated = get_bracket(session).successive_halving("score", 1.0)
    for trial in eliminated:
        trial.set_status(Trial.TERMINATED)
    restore_session(session)
    assert get_bracket(session).trials_to_unpause == set(get_bracket(session).current_trials()) == set(promoted)


def test_trials_extended_from_a_milestone_are_halved_at_it(session):
    for trial in session.trials:
        save_result(trial, 2)
        session.scheduler.on_trial_complete(session.controller, trial, trial.last_result)
    for trial in session.trials:
        add_trial_to_scheduler(session, trial)
    restore_session(session)
    assert get_statuses(session) == [Trial.TERMINATED] + [Trial.PAUSED] * 3
    assert get_bracket(session).trials_to_unpause == set(session.trials[1:])


def test_bracket_without_saved_state_advances_to_its_trials(session):
    for trial in session.trials[:3]:
        trial.set_status(Trial.TERMINATED)
    save_result(session.trials[3], 5)
    restore_session(session)
    advance_stalled_scheduler(session)
    assert session.scheduler.choose_trial_to_run(session.controller) is session.trials[3]
