"""A checkpoint has the replay data that is in memory, including what the user has edited in place."""

import pytest
from ray.rllib.algorithms.callbacks import DefaultCallbacks
from support import envs, policy_scenarios, scenarios
from support.replay import list_reward_arrays, list_rewards
from support.training import build_algorithm, train_and_save

from rllib_restore_fix import from_checkpoint
from rllib_restore_fix.checkpointing.reachability import is_reachable_by_user
from rllib_restore_fix.storage import segments

pytestmark = pytest.mark.usefixtures("cluster")
STACKS = pytest.mark.parametrize("scenario_module", [scenarios, policy_scenarios], ids=["learner", "policy"])


@STACKS
def test_rewards_that_are_edited_through_earlier_references_are_saved(tmp_path, scenario_module):
    algorithm = train_and_save(scenario_module.make_dqn_config(), tmp_path / "0", 2)
    for number in (1, 2):  # The second edit follows a restore.
        references = list_reward_arrays(algorithm)
        algorithm.save(tmp_path / "unedited")
        for rewards in references[::2]:
            rewards[0] = 7.0 + number
        algorithm.save(tmp_path / str(number))
        restored = from_checkpoint(tmp_path / str(number), strict=True)
        assert 7.0 + number in list_rewards(restored)
        assert list_rewards(restored) == list_rewards(algorithm)
        algorithm = restored


def test_an_edit_to_an_open_episode_is_saved(tmp_path, monkeypatch):
    def get_chunks(algorithm):
        (chunks,) = algorithm.env_runner._ongoing_episodes_for_metrics.values()
        return chunks

    monkeypatch.setattr(segments, "SEGMENT_ITEMS", 3)
    algorithm = train_and_save(scenarios.make_sac_config(), tmp_path / "first", 1)
    get_chunks(algorithm)[1].set_rewards(new_data=7.0, at_indices=0)
    algorithm.save(tmp_path / "second")
    assert get_chunks(from_checkpoint(tmp_path / "second"))[1].get_rewards(0) == 7.0


class Relabeler(DefaultCallbacks):
    pass


@STACKS
def test_edits_are_ruled_out_only_if_no_code_of_the_user_runs(scenario_module):
    def is_reachable(is_owned_by_command, **settings):
        algorithm = build_algorithm(scenario_module.make_sac_config().update_from_dict(settings))
        algorithm._run_metadata.is_owned_by_command = is_owned_by_command
        return is_reachable_by_user(algorithm, algorithm._run_metadata)

    assert not is_reachable(True)
    assert is_reachable(False)
    assert is_reachable(True, env=envs.Walk)
    assert is_reachable(True, callbacks_class=Relabeler)
    assert is_reachable(True, custom_evaluation_function=lambda algorithm, runners: {})
