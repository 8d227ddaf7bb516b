import json

import pytest
from ray.tune.schedulers import PopulationBasedTrainingReplay
from support.stub_trials import make_result, make_trial

from rllib_restore_fix.tune.internals.pbt_replay import get_replayed_config, seek_replay


@pytest.mark.parametrize(("iteration", "change_count"), [(0, 0), (1, 0), (2, 1), (3, 2), (4, 2), (5, 3), (9, 3)])
def test_position_follows_the_checkpoint(tmp_path, iteration, change_count):
    # Two changes have step 2, so the scheduler applies the second one at iteration 3.
    changes = [["0", "0", step, step, {"lr": index}, {"lr": index + 1}] for index, step in enumerate([2, 2, 5])]
    (tmp_path / "policy.txt").write_text("".join(f"{json.dumps(change)}\n" for change in changes))
    scheduler = PopulationBasedTrainingReplay(str(tmp_path / "policy.txt"))
    trial = make_trial("a", checkpoint_result=make_result(iteration) if iteration else None)
    assert get_replayed_config(scheduler, trial) == {"lr": change_count}
    seek_replay(scheduler, trial)
    remaining = [config["lr"] for _, config in filter(None, [scheduler._next_policy, *scheduler._policy_iter])]
    assert remaining == [1, 2, 3][change_count:]
