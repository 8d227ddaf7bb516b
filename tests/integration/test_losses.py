"""State that cannot be restored is reported, and all other state is still restored."""

import importlib
import sys
import threading

import numpy as np
import pytest
from gymnasium.envs.classic_control import PendulumEnv
from ray.rllib.algorithms.callbacks import DefaultCallbacks
from ray.rllib.algorithms.sac import SAC
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModule, MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from support import envs
from support.scenarios import (
    add_two_agents,
    make_dqn_config,
    make_filter_connector,
    make_flatten_connector,
    make_ppo_config,
    make_sac_config,
    make_self_play_config,
)
from support.training import build_algorithm, hash_weights, train_and_save, train_iterations

from rllib_restore_fix import CheckpointAttributes, RestorableSAC, RestoreError, from_checkpoint
from rllib_restore_fix.formats.discovery import find_checkpoint

pytestmark = pytest.mark.usefixtures("cluster")


def get_sub_env(algorithm):
    return algorithm.env_runner.env.unwrapped.envs[0].unwrapped


class CustomPendulum(PendulumEnv):
    def __init__(self, config):
        super().__init__()


class OptedInPendulum(CheckpointAttributes, CustomPendulum):
    pass


def test_an_external_env_starts_a_new_episode_from_its_restored_rng(tmp_path, caplog):
    original = train_and_save(make_sac_config(envs.ConnectedWalk), tmp_path, 2)
    next_start = get_sub_env(original).reset()[0]
    restored = from_checkpoint(tmp_path)
    assert list(restored.restore_report.lost) == ["env"]
    assert "ConnectedWalk" in restored.restore_report.lost["env"]
    assert "checkpoint_state()" in caplog.text

    open_episodes = len(restored.local_replay_buffer.episodes)
    train_iterations(restored, 2)
    np.testing.assert_array_equal(restored.local_replay_buffer.episodes[open_episodes].get_observations(0), next_start)
    assert len(restored.local_replay_buffer) == 4 * 24


@pytest.mark.parametrize("env_class", [CustomPendulum, OptedInPendulum])
def test_a_subclass_of_a_gymnasium_env_keeps_its_inherited_state(tmp_path, env_class):
    expected = train_iterations(train_and_save(make_sac_config(env_class), tmp_path, 2), 1)
    assert train_iterations(from_checkpoint(tmp_path, strict=True), 1) == expected


def test_strict_raises_before_modifying_the_algorithm_but_allows_skipped_parts(tmp_path):
    algorithm = train_and_save(make_sac_config(envs.ConnectedWalk), tmp_path, 2)
    train_iterations(algorithm, 1)
    with pytest.raises(RestoreError, match=r"strict=True.*ConnectedWalk"):
        algorithm.restore(tmp_path, strict=True)
    assert algorithm.iteration == 3
    algorithm.restore(tmp_path, strict=True, skip=["env"])
    assert algorithm.iteration == 2


def test_an_unpicklable_info_value_is_the_only_loss(tmp_path, caplog):
    original = train_and_save(make_sac_config(envs.WalkWithHandles), tmp_path, 2)
    assert "Handle could not be pickled" in caplog.text
    assert "replay_buffer" in find_checkpoint(tmp_path).manifest.info["lost"]
    expected = train_iterations(original, 1)
    restored = from_checkpoint(tmp_path)
    assert restored.local_replay_buffer.episodes[0].get_infos(3)["steps"] == 3
    assert not restored.restore_report.exact
    assert train_iterations(restored, 1) == expected


class LockCallback(CheckpointAttributes, DefaultCallbacks):
    checkpoint_attributes = ("lock",)

    def __init__(self):
        self.lock = threading.Lock()


class RaisingCallback(CheckpointAttributes, DefaultCallbacks):
    def checkpoint_state(self):
        raise ValueError("a typo")


class CountingCallback(CheckpointAttributes, DefaultCallbacks):
    def __init__(self):
        self.results = 0

    def on_train_result(self, **kwargs):
        self.results += 1


@pytest.mark.parametrize(("callback", "cause"), [(LockCallback, "could not be pickled"), (RaisingCallback, "a typo")])
def test_user_state_that_cannot_be_saved_is_reported_at_save_time(tmp_path, caplog, callback, cause):
    original = train_and_save(make_ppo_config().callbacks(callback), tmp_path, 2)
    assert cause in caplog.text
    expected = train_iterations(original, 1)
    restored = from_checkpoint(tmp_path)
    assert callback.__name__ in restored.restore_report.lost["user_state"]
    assert train_iterations(restored, 1) == expected


def test_a_callback_that_does_not_declare_its_counter_is_named(tmp_path):
    train_and_save(make_ppo_config().callbacks(CountingCallback), tmp_path, 2)
    assert "CountingCallback.results" in from_checkpoint(tmp_path).restore_report.lost["user_state"]


@pytest.mark.parametrize("stock", [True, False], ids=["stock checkpoint", "skipped buffer"])
def test_an_empty_buffer_is_warmed_up_again_even_across_another_restore(tmp_path, stock):
    config = make_sac_config().training(num_steps_sampled_before_learning_starts=60)
    original = SAC(config) if stock else RestorableSAC(config)
    train_iterations(original, 4)
    original.save(str(tmp_path / "first"))
    restored = from_checkpoint(tmp_path / "first", skip=[] if stock else ["replay_buffer"])
    assert "replay_buffer" in restored.restore_report.lost
    assert train_iterations(restored, 1)[0]["weights"] == hash_weights(original)

    restored.save(tmp_path / "second")
    restored = from_checkpoint(tmp_path / "second")
    assert [step["weights"] == hash_weights(original) for step in train_iterations(restored, 2)] == [True, False]
    assert restored.config.num_steps_sampled_before_learning_starts == 60


def test_a_rollback_that_skips_the_buffer_keeps_the_current_one(tmp_path):
    algorithm = train_and_save(make_sac_config(), tmp_path, 2)
    train_iterations(algorithm, 1)
    algorithm.restore(tmp_path, skip=["replay_buffer"])
    train_iterations(algorithm, 1)
    assert len(algorithm.local_replay_buffer) == 4 * 24


def test_a_stock_checkpoint_restores_its_state_and_reports_the_missing_parts(tmp_path):
    config = make_ppo_config().env_runners(env_to_module_connector=make_filter_connector)
    original = config.build_algo()
    train_iterations(original, 2)
    original.save(str(tmp_path))
    restored = from_checkpoint(tmp_path)
    assert {"env", "rng", "counters"} <= restored.restore_report.lost.keys()
    assert "coefficients" in restored.restore_report.lost
    assert restored.restore_report.changes == []
    assert hash_weights(restored) == hash_weights(original)
    for get_state in (
        lambda algorithm: algorithm.learner_group.get_state()["learner"]["optimizer"],
        lambda algorithm: algorithm.env_runner.get_state()["rl_module"],
        lambda algorithm: algorithm.env_runner._env_to_module.connectors[0]._filters[None].running_stats.mean,
    ):
        np.testing.assert_equal(get_state(restored), get_state(original))
    assert train_iterations(restored, 1)[0]["train/num_env_steps_sampled_lifetime"] == "180.0"


def test_a_stock_checkpoint_without_its_learner_is_corrupt(tmp_path):
    make_dqn_config().build_algo().save(str(tmp_path))
    (tmp_path / "learner_group/learner/rl_module/default_policy/module_state.pkl").unlink()
    with pytest.raises(RestoreError, match="default_policy is missing"):
        from_checkpoint(tmp_path)


@pytest.mark.parametrize("stock", [False, True])
def test_self_play_opponents_are_restored_into_the_original_config(tmp_path, stock):
    original = make_self_play_config().build_algo() if stock else build_algorithm(make_self_play_config())
    train_iterations(original, 4)
    original.save(str(tmp_path))
    restored = build_algorithm(make_self_play_config())
    restored.restore(tmp_path)
    assert (
        set(restored.config.policies)
        == set(restored.env_runner.module.keys())
        == {"p0", "p1", "opponent2", "opponent4"}
    )
    assert restored.env_runner.config.policy_mapping_fn(1, None) == "opponent4"
    assert restored.learner_group._learner.config.policies_to_train == ["p0"]
    assert hash_weights(restored) == hash_weights(original)
    train_iterations(restored, 2)
    restored.restore(tmp_path)
    assert "opponent6" not in {*restored.config.policies, *restored.env_runner.module.keys()}


def test_a_module_whose_source_has_moved_is_an_error_that_names_the_class(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_models.py").write_text(
        "from ray.rllib.algorithms.ppo.torch import default_ppo_torch_rl_module as ppo\n"
        "class MyModule(ppo.DefaultPPOTorchRLModule): ...\n"
    )
    spec = RLModuleSpec(importlib.import_module("my_models").MyModule)
    train_and_save(make_ppo_config().rl_module(rl_module_spec=spec), tmp_path / "checkpoint")
    (tmp_path / "my_models.py").unlink()
    del sys.modules["my_models"]
    with pytest.raises(RestoreError, match=r"my_models\.MyModule"):
        from_checkpoint(tmp_path / "checkpoint")


def test_optimizer_settings_keep_their_types_and_the_kl_coefficient_continues(tmp_path):
    algorithms = train_and_save(make_ppo_config(), tmp_path, 2), from_checkpoint(tmp_path)
    learners = [algorithm.learner_group._learner for algorithm in algorithms]
    original, restored = (
        {key: repr(value) for key, value in learner.get_optimizer().param_groups[0].items() if key != "params"}
        for learner in learners
    )
    assert restored == original
    assert (restored["betas"], restored["foreach"]) == ("(0.9, 0.999)", "None")
    original, restored = (float(learner.curr_kl_coeffs_per_module["default_policy"]) for learner in learners)
    assert restored == original != pytest.approx(0.2)


class NextTask(DefaultCallbacks):
    def on_train_result(self, *, algorithm, **kwargs):
        algorithm.env_runner.config.environment(env_config={"bonus": float(algorithm.iteration)})
        algorithm.env_runner.make_env()


def test_a_curriculum_that_recreates_the_env_resumes_on_its_task(tmp_path):
    original = train_and_save(make_ppo_config(envs.Walk).callbacks(NextTask), tmp_path / "first", iterations=0)
    first_results = train_iterations(original, 2)
    original.save(tmp_path / "later")
    expected = train_iterations(original, 1)
    assert train_iterations(from_checkpoint(tmp_path / "later", strict=True), 1) == expected
    original.restore(tmp_path / "first")
    assert train_iterations(original, 2) == first_results


def test_a_generated_map_is_restored(tmp_path):
    config = make_ppo_config("FrozenLake-v1", {"map_name": None}).env_runners(
        env_to_module_connector=make_flatten_connector
    )
    expected = train_iterations(train_and_save(config, tmp_path, 2), 2)
    assert train_iterations(from_checkpoint(tmp_path), 2) == expected


def test_a_save_inside_an_iteration_is_reported(tmp_path):
    config = make_ppo_config().evaluation(evaluation_interval=1, evaluation_duration=1)
    train_iterations(
        build_algorithm(config.callbacks(on_evaluate_end=lambda *, algorithm, **kwargs: algorithm.save(tmp_path))), 1
    )
    assert "on_train_result" in from_checkpoint(tmp_path).restore_report.lost["iteration"]


class CountingModules(CheckpointAttributes, MultiRLModule):
    checkpoint_attributes = ("count",)
    count = 0


def test_the_container_of_modules_can_have_state(tmp_path):
    spec = MultiRLModuleSpec(CountingModules, rl_module_specs={"p0": RLModuleSpec(), "p1": RLModuleSpec()})
    algorithm = build_algorithm(add_two_agents(make_ppo_config(envs.TwoCartPoles)).rl_module(rl_module_spec=spec))
    algorithm.learner_group._learner.module.count = 5
    algorithm.save(tmp_path)
    assert from_checkpoint(tmp_path).learner_group._learner.module.count == 5
