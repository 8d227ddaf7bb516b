from types import SimpleNamespace

import pytest
from ray.tune.schedulers import FIFOScheduler, PopulationBasedTraining
from support.stub_trials import add_checkpoint, make_result, make_session, make_trial

from rllib_restore_fix.tune import retention
from rllib_restore_fix.tune.journal import TrialEntry

pytestmark = pytest.mark.any_ray


@pytest.mark.parametrize(("uses_pbt", "expected"), [(False, [1, 2, 3]), (True, [1, 3])])
def test_checkpoint_that_pbt_can_exploit_is_not_deleted(monkeypatch, uses_pbt, expected):
    deleted = []
    monkeypatch.setattr(retention, "delete_checkpoint", lambda location: deleted.append(location.name))
    trial, scheduler = make_trial("a"), FIFOScheduler()
    for iteration in range(1, 7):
        add_checkpoint(trial, make_result(iteration))
    if uses_pbt:
        scheduler = PopulationBasedTraining(metric="score", mode="max", hyperparam_mutations={"lr": [1, 2]})
        scheduler._trial_state[trial] = SimpleNamespace(last_checkpoint=object(), last_result=make_result(2))
    recorder = SimpleNamespace(entries={"a": TrialEntry(("", ""), trial.status, kept_iterations=[])})
    trial_retention = retention.TrialRetention(make_session(scheduler), recorder)
    trial_retention.unregister_surplus(trial)
    trial_retention.delete_surplus()
    assert deleted == [f"checkpoint_{iteration:06d}" for iteration in expected]
