import pytest
from ray.tune import PlacementGroupFactory
from ray.tune.schedulers import ResourceChangingScheduler
from support.stub_trials import make_trial

from rllib_restore_fix.tune.internals.reallocation import resume_reallocations


def make_resources(cpu_count):
    return PlacementGroupFactory([{"CPU": cpu_count}])


@pytest.mark.parametrize(
    ("requested_cpus", "cluster_cpus", "is_kept"), [(2, 8, True), (2, 3, False), (1, 8, False)], ids=str
)
def test_reallocations_need_a_large_enough_cluster_and_an_unchanged_request(requested_cpus, cluster_cpus, is_kept):
    scheduler, trial = ResourceChangingScheduler(), make_trial("a")
    scheduler._base_trial_resources = make_resources(2)
    scheduler.set_trial_resources(trial, make_resources(4))
    scheduler._trials_to_reallocate[trial] = {"cpu": 6}
    trial.update_resources(make_resources(requested_cpus))
    kept = resume_reallocations(
        scheduler, {trial: make_resources(4)}, lambda resources: resources.required_resources["CPU"] <= cluster_cpus
    )
    assert kept == ({trial: make_resources(4)} if is_kept else {})
    assert scheduler._trials_to_reallocate == ({trial: make_resources(6)} if is_kept else {})
    assert scheduler.base_trial_resources == make_resources(requested_cpus)
