from support.stub_trials import add_checkpoint, make_result, make_trial

from rllib_restore_fix.tune.internals.trials import get_registered_checkpoints, serialize_trial


def list_iterations(trial):
    return sorted({result.metrics["training_iteration"] for result in get_registered_checkpoints(trial)})


def test_max_checkpoints_limits_the_serialized_trial_but_not_the_trial():
    trial = make_trial("a")
    trial.create_placement_group_factory()
    for iteration in range(1, 6):
        add_checkpoint(trial, make_result(iteration))
    _, metadata = serialize_trial(trial, max_checkpoints=2)
    restored = make_trial("a")
    restored.restore_run_metadata(metadata)
    assert list_iterations(restored) == [4, 5]
    # Tune's own snapshot uses the cached JSON.
    restored.restore_run_metadata(trial.get_json_state()[1])
    assert list_iterations(restored) == list_iterations(trial) == [1, 2, 3, 4, 5]
