import pytest
from ray.tune.experiment import Trial
from ray.tune.schedulers import MedianStoppingRule, ResourceChangingScheduler
from support.stub_trials import make_result, make_session, make_trial

from rllib_restore_fix.state.codec import pickling
from rllib_restore_fix.tune.internals.schedulers import (
    SchedulerCapturer,
    rebuild_scheduler,
    reconcile_scheduler,
    restore_scheduler_state,
)

OTHER_METRICS = {f"learners/metric_{index}": float(index) for index in range(100)}


class CustomRule(MedianStoppingRule):
    pass


def make_rule(cls=MedianStoppingRule):
    return cls("training_iteration", "score", "max", grace_period=2, min_samples_required=1)


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("cls", [MedianStoppingRule, CustomRule])
def test_bytes_captured_for_a_result_do_not_grow(cls, is_wrapped):
    rule, trial, records = make_rule(cls), make_trial("a"), []
    session = make_session(ResourceChangingScheduler(rule) if is_wrapped else rule, base_scheduler=rule)
    capturer, sizes = SchedulerCapturer(session, records.extend), []
    for count in (300, 5000):
        rule._results[trial] += [make_result(index, **OTHER_METRICS) for index in range(count)]
        capturer.capture_state()
        records.clear()
        rule._results[trial].append(make_result(1, **OTHER_METRICS))
        sizes.append(len(capturer.capture_state()) + len(pickling.dumps(records)))
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize(("cls", "saved_metrics"), [(MedianStoppingRule, {}), (CustomRule, OTHER_METRICS)])
def test_appended_replaced_and_removed_results_are_restored(cls, saved_metrics):
    rule, records = make_rule(cls), []
    appended, replaced, removed = trials = [make_trial(trial_id) for trial_id in "abc"]
    capturer = SchedulerCapturer(make_session(rule), records.extend)
    for iteration in (1, 2):
        for trial in trials:
            rule._results[trial].append(make_result(iteration, **OTHER_METRICS))
        capturer.capture_state()
    rule._results[replaced] = [make_result(iteration, 7.0, **OTHER_METRICS) for iteration in (1, 2, 3)]
    del rule._results[removed]
    state, restored = capturer.capture_state(), make_rule(cls)
    restore_scheduler_state(make_session(restored), state, records, trials, restore_time_budget=True)
    assert restored._results == {
        appended: [make_result(iteration, **saved_metrics) for iteration in (1, 2)],
        replaced: [make_result(iteration, 7.0, **saved_metrics) for iteration in (1, 2, 3)],
    }


def test_stopped_trial_can_repeat_the_results_after_its_checkpoint():
    rule = make_rule()
    best = make_trial("best", Trial.TERMINATED)
    stopped, unsaved = make_trial("stopped", checkpoint_result=make_result(1)), make_trial("unsaved")
    session = make_session(rule, [best, stopped, unsaved])
    for trial, score, iterations in ((best, 1.0, (1, 2)), (unsaved, 0.0, (1,)), (stopped, 0.0, (1, 2))):
        for iteration in iterations:
            rule.on_trial_result(session.controller, trial, make_result(iteration, score))
    assert rule._stopped_trials == {stopped}
    reconcile_scheduler(session)
    assert rule.on_trial_result(session.controller, stopped, make_result(2)) == rule.STOP
    assert {trial: len(results) for trial, results in rule._results.items()} == {best: 2, stopped: 2}


def test_rule_is_rebuilt_from_logged_results():
    rule, best, worst = make_rule(), make_trial("best", Trial.TERMINATED), make_trial("worst")
    session = make_session(rule, [best, worst])
    rebuild_scheduler(session, {best: [make_result(1, 1.0), make_result(2, 1.0)], worst: []})
    assert rule.on_trial_result(session.controller, worst, make_result(2)) == rule.STOP
