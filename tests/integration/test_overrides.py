"""A changed setting applies from the first update, and all other state continues."""

import functools
import math

import numpy as np
import pandas
import pytest
import torch
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.utils.replay_buffers import PrioritizedEpisodeReplayBuffer
from support import envs
from support.scenarios import (
    SCHEDULES,
    add_two_agents,
    make_dqn_config,
    make_filter_connector,
    make_ppo_config,
    make_sac_config,
)
from support.training import build_algorithm, hash_weights, train_and_save, train_iterations

from rllib_restore_fix import Change, ConfigError, RestoreError, from_checkpoint
from rllib_restore_fix.audit.graph import capture_object_graph, find_differences
from rllib_restore_fix.state.core.attributes import get_attributes
from rllib_restore_fix.state.replay.reinsertion import _iter_prioritized_steps

pytestmark = pytest.mark.usefixtures("cluster")
MODULE = "default_policy"


def get_learner(algorithm):
    return algorithm.learner_group._learner


def get_learning_rate(algorithm, name="default_optimizer"):
    return float(get_learner(algorithm).get_optimizer(MODULE, name).param_groups[0]["lr"])


def build_and_restore(config, directory):
    algorithm = build_algorithm(config)
    algorithm.restore(directory)
    return algorithm


OVERRIDE_METHODS = {
    "dict": lambda directory: from_checkpoint(directory, overrides={"lr": 0.0}),
    "section": lambda directory: from_checkpoint(directory, overrides={"training": {"lr": 0.0}}),
    "function": lambda directory: from_checkpoint(directory, overrides=lambda config: config.training(lr=0.0)),
    "config object": lambda directory: from_checkpoint(directory, config=make_ppo_config().training(lr=0.0)),
    "config dict": lambda directory: from_checkpoint(directory, config=make_ppo_config().training(lr=0.0).to_dict()),
    "built differently": lambda directory: build_and_restore(make_ppo_config().training(lr=0.0), directory),
}


@pytest.mark.parametrize("method", OVERRIDE_METHODS)
def test_a_new_learning_rate_applies_to_the_first_update(tmp_path, method):
    original = train_and_save(make_ppo_config(), tmp_path)
    restored = OVERRIDE_METHODS[method](tmp_path)
    assert [(c.key, c.old, c.new) for c in restored.restore_report.changes] == [("lr", 1e-3, 0.0)]
    assert not restored.restore_report.exact
    assert (
        get_learner(restored).curr_kl_coeffs_per_module[MODULE]
        == get_learner(original).curr_kl_coeffs_per_module[MODULE]
    )
    assert train_iterations(restored, 1)[0]["weights"] == hash_weights(original)


def test_new_schedules_start_at_the_saved_step_and_new_coefficients_replace_adapted_ones(tmp_path):
    train_and_save(make_ppo_config().training(**SCHEDULES), tmp_path)
    overrides = {
        "lr": [[0, 1.0], [360, 0.0]],
        "entropy_coeff_schedule": [[0, 0.0], [720, 1.0]],
        "kl_coeff": 3.0,
        "clip_param": 0.05,
    }
    restored = from_checkpoint(tmp_path, overrides=overrides)
    assert get_learning_rate(restored) == 0.5
    assert get_learner(restored).entropy_coeff_schedulers_per_module[MODULE].get_current_value() == 0.25
    assert get_learner(restored).curr_kl_coeffs_per_module[MODULE] == 3.0
    assert get_learner(restored).config.clip_param == 0.05


def test_torch_schedulers_keep_their_decay_of_a_new_rate(tmp_path):
    halving = functools.partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)
    train_and_save(make_ppo_config().experimental(_torch_lr_scheduler_classes=[halving]), tmp_path)
    restored = from_checkpoint(tmp_path, overrides={"lr": 0.8})
    assert get_learning_rate(restored) == pytest.approx(0.1)
    train_iterations(restored, 1)
    assert get_learning_rate(restored) == pytest.approx(0.05)


def test_other_sac_rates_and_alpha_continue_until_they_are_changed(tmp_path):
    original = train_and_save(make_sac_config(), tmp_path)
    restored = from_checkpoint(tmp_path, overrides={"actor_lr": 0.01})
    assert (get_learning_rate(restored, "policy"), get_learning_rate(restored, "qf")) == (0.01, 3e-4)
    assert get_learner(restored).curr_log_alpha[MODULE] == get_learner(original).curr_log_alpha[MODULE] != 0

    restored = from_checkpoint(tmp_path, overrides={"initial_alpha": 0.5})
    assert get_learner(restored).curr_log_alpha[MODULE].item() == pytest.approx(math.log(0.5))
    train_iterations(restored, 1)
    assert get_learner(restored).curr_log_alpha[MODULE].item() != pytest.approx(math.log(0.5))


def get_priorities(algorithm):
    return {
        key: tree[leaf] for key, leaf, tree, _ in _iter_prioritized_steps(get_attributes(algorithm.local_replay_buffer))
    }


@pytest.mark.parametrize(
    "config",
    [
        lambda: make_sac_config(envs.Walk),
        lambda: add_two_agents(
            make_sac_config(envs.TwoPendulums, type="MultiAgentPrioritizedEpisodeReplayBuffer", alpha=0.6, beta=0.4)
        ),
    ],
    ids=["single agent", "multi-agent"],
)
def test_a_resized_buffer_keeps_the_newest_steps_with_their_priorities(tmp_path, config):
    original = train_and_save(config(), tmp_path)
    episodes = [episode.id_ for episode in original.local_replay_buffer.episodes]
    grown = from_checkpoint(tmp_path, overrides={"replay_buffer_config.capacity": 5000})
    assert grown.restore_report.changes == [Change("replay_buffer_config.capacity", 400, 5000, "overridden")]
    assert (grown.local_replay_buffer.capacity, grown.restore_report.lost) == (5000, {})
    assert get_priorities(grown) == get_priorities(original)

    shrunk = from_checkpoint(tmp_path, overrides={"replay_buffer_config": {"capacity": 40}})
    remaining_ids = [episode.id_ for episode in shrunk.local_replay_buffer.episodes]
    assert 20 < len(shrunk.local_replay_buffer) <= 40
    assert remaining_ids == episodes[-len(remaining_ids) :]
    assert get_priorities(shrunk).items() < get_priorities(original).items()
    for algorithm in (grown, shrunk):
        assert train_iterations(algorithm, 2)[-1]["weights"] != hash_weights(original)


def test_one_episode_longer_than_the_new_capacity_is_truncated_to_its_newest_steps(tmp_path):
    original = train_and_save(make_sac_config(), tmp_path)
    restored = from_checkpoint(tmp_path, overrides={"buffer_size": 30})
    (old,), (new,) = original.local_replay_buffer.episodes, restored.local_replay_buffer.episodes
    np.testing.assert_array_equal(new.get_rewards(), old.get_rewards()[-30:])
    assert list(get_priorities(restored).values()) == list(get_priorities(original).values())[-30:]
    train_iterations(restored, 1)


def test_a_buffer_can_change_its_type(tmp_path):
    original = train_and_save(make_dqn_config(), tmp_path)
    restored = from_checkpoint(tmp_path, overrides={"replay_buffer_config.type": "EpisodeReplayBuffer"})
    assert type(restored.local_replay_buffer).__name__ == "EpisodeReplayBuffer"
    assert len(restored.local_replay_buffer) == len(original.local_replay_buffer)
    train_iterations(restored, 1)


def test_a_new_env_config_applies_to_new_episodes(tmp_path):
    train_and_save(make_sac_config(envs.Walk, {"length": 13}), tmp_path)
    restored = from_checkpoint(tmp_path, overrides={"env_config.bonus": 1000.0})
    assert restored.config.env_config == {"length": 13, "bonus": 1000.0}
    assert "the environment changed" in restored.restore_report.lost["env"]
    old_episodes = len(restored.local_replay_buffer.episodes)
    train_iterations(restored, 1)
    first_new = restored.local_replay_buffer.episodes[old_episodes]
    assert first_new.t_started == 0
    assert min(first_new.get_rewards()) > 900


def test_only_an_explicit_seed_reseeds_the_rngs(tmp_path):
    expected = train_iterations(train_and_save(make_sac_config(), tmp_path), 1)
    branches = [train_iterations(from_checkpoint(tmp_path, overrides={"seed": seed}), 1) for seed in (1, 1, 2)]
    assert expected != branches[0] == branches[1] != branches[2]
    rebuilt = build_and_restore(make_sac_config().debugging(seed=1), tmp_path)
    assert train_iterations(rebuilt, 1) == expected
    assert "override the seed" in str(rebuilt.restore_report)


@pytest.mark.parametrize(
    ("make_changed_config", "message"),
    [
        (
            lambda: make_ppo_config(envs.Walk).rl_module(model_config={"fcnet_hiddens": [32]}),
            r"is \(16, 2\) in the checkpoint and \(32, 2\) here",
        ),
        (
            lambda: make_ppo_config(envs.Walk, {"size": 5}),
            r"observation space is Box\(\(2,\)\) in the checkpoint and Box\(\(5,\)\) here",
        ),
    ],
)
def test_a_change_incompatible_with_the_weights_shows_both_shapes_and_applies_nothing(
    tmp_path, make_changed_config, message
):
    train_and_save(make_ppo_config(envs.Walk).rl_module(model_config={"fcnet_hiddens": [16]}), tmp_path, 1)
    algorithm = build_algorithm(
        make_changed_config().rl_module(
            model_config={"fcnet_hiddens": make_changed_config().model_config["fcnet_hiddens"]}
        )
    )
    before = capture_object_graph(algorithm)
    with pytest.raises(ConfigError, match=message):
        algorithm.restore(tmp_path)
    assert list(find_differences(before, capture_object_graph(algorithm))) == []


def test_an_env_that_is_not_registered_here_is_named_and_can_be_replaced(tmp_path):
    import gymnasium as gym

    gym.register("Vanishing-v0", envs.Walk)
    train_and_save(make_ppo_config("Vanishing-v0"), tmp_path, 1)
    del gym.registry["Vanishing-v0"]
    with pytest.raises(RestoreError, match=r"'Vanishing-v0' is not registered here.*overrides"):
        from_checkpoint(tmp_path, overrides={"num_env_runners": 1})
    assert train_iterations(from_checkpoint(tmp_path, overrides={"env": envs.Walk}), 1)[0]["iteration"] == 2


@pytest.mark.parametrize("stock", [False, True])
def test_an_env_class_that_is_not_installed_here_is_named_and_can_be_replaced(tmp_path, monkeypatch, stock):
    monkeypatch.setattr(
        envs, "Simulator", type("Simulator", (envs.Walk,), {"__module__": envs.__name__}), raising=False
    )
    config = make_ppo_config(envs.Simulator)
    algorithm = config.build_algo() if stock else build_algorithm(config)
    algorithm.save(str(tmp_path))
    monkeypatch.undo()
    with pytest.raises(RestoreError, match=r"envs\.Simulator cannot be imported.*overrides=\{'env'"):
        from_checkpoint(tmp_path)
    train_iterations(from_checkpoint(tmp_path, overrides={"env": "support.envs:Walk"}), 1)


@pytest.mark.parametrize(
    "table",
    [
        lambda n: pandas.DataFrame({"price": [n], "name": ["a"]}),
        torch.tensor,
        lambda n: [[i] for i in range(3000)] + [[n]],
    ],
)
def test_a_change_to_data_in_env_config_is_detected(tmp_path, table):
    train_and_save(make_ppo_config(envs.Walk, {"table": table(1.0)}), tmp_path, 1)
    assert from_checkpoint(tmp_path, overrides={"env_config.table": table(1.0)}).restore_report.exact
    assert "env" in from_checkpoint(tmp_path, overrides={"env_config.table": table(2.0)}).restore_report.lost


@pytest.mark.parametrize(
    "config", [make_ppo_config, lambda env: make_dqn_config(env, type="MultiAgentEpisodeReplayBuffer")]
)
def test_a_module_can_be_dropped(tmp_path, config):
    train_and_save(add_two_agents(config(envs.TwoCartPoles)), tmp_path)
    restored = from_checkpoint(tmp_path, overrides={"policies": ["p0"], "policy_mapping_fn": lambda *_, **__: "p0"})
    assert {"modules", "env"} <= restored.restore_report.lost.keys()
    assert train_iterations(restored, 2)[-1]["iteration"] == 5


class RecentEpisodeReplayBuffer(PrioritizedEpisodeReplayBuffer):
    def __init__(self, recent=0.1, **kwargs):
        super().__init__(**kwargs)
        self.recent = recent


def test_settings_that_rllib_stores_in_its_state_take_their_new_values(tmp_path):
    config = make_dqn_config(envs.Walk, {"discrete": True}).env_runners(env_to_module_connector=make_filter_connector)
    config.replay_buffer_config["type"] = f"{__name__}.RecentEpisodeReplayBuffer"
    train_and_save(config, tmp_path)
    overrides = {
        "replay_buffer_config.recent": 0.9,
        "metrics_num_episodes_for_smoothing": 3,
        "env_to_module_connector": lambda env, spaces, device: MeanStdFilter(clip_by_value=0.1),
    }
    restored = from_checkpoint(tmp_path, overrides=overrides)
    train_iterations(restored, 1)
    assert restored.local_replay_buffer.recent == 0.9
    assert restored.env_runner.metrics.stats["episode_return_mean"]._window == 3
    assert restored.env_runner._env_to_module.connectors[0]._filters[None].clip == 0.1

    train_and_save(make_sac_config(), tmp_path, 1)
    restored = from_checkpoint(tmp_path, overrides={"model_config.log_std_clip_param": 0.5})
    assert restored.get_module().pi.log_std_clip_param_const == 0.5


def test_a_model_override_applies_to_a_module_that_has_its_own_spec(tmp_path):
    train_and_save(
        make_ppo_config().rl_module(rl_module_spec=RLModuleSpec(model_config={"fcnet_hiddens": [16]})), tmp_path, 1
    )
    with pytest.raises(ConfigError, match=r"\(99, 4\) here"):
        from_checkpoint(tmp_path, overrides={"model_config.fcnet_hiddens": [99]})
