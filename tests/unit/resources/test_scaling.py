"""Scaling a config down, as a pure function of the config and the available resources."""

import random

import pytest
from ray.rllib.algorithms.dqn.dqn import calculate_rr_weights
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig
from support import envs

from rllib_restore_fix import ConfigError
from rllib_restore_fix.compat.config_view import ConfigView
from rllib_restore_fix.config.overrides import validate_config
from rllib_restore_fix.resources.requests import AvailableResources, get_resource_requests, is_schedulable
from rllib_restore_fix.resources.scaling import ACTOR_COUNT_SETTINGS, compute_compensation, compute_scaled_settings


def make_random_config(rng):
    config = rng.choice([PPOConfig, SACConfig, IMPALAConfig])().environment(rng.choice(["Pendulum-v1", envs.Walk]))
    config.env_runners(
        num_env_runners=rng.choice([0, 1, 2, 7, 10, 64]),
        num_envs_per_env_runner=rng.choice([1, 2]),
        num_cpus_per_env_runner=rng.choice([0.5, 1, 1, 4]),
        num_gpus_per_env_runner=rng.choice([0, 0, 0, 0.3]),
        custom_resources_per_env_runner=rng.choice([{}, {}, {"license": 1}]),
    )
    config.learners(num_learners=rng.choice([0, 1, 2, 4]), num_gpus_per_learner=rng.choice([0, 0.5, 1]))
    config.training(train_batch_size_per_learner=rng.choice([500, 1000]))
    if isinstance(config, IMPALAConfig):
        config.learners(num_aggregator_actors_per_learner=rng.choice([0, 2]))
    if isinstance(config, SACConfig):
        config.training(training_intensity=rng.choice([None, 800.0]))
    if rng.random() < 0.5:
        config.evaluation(
            evaluation_interval=1,
            evaluation_num_env_runners=rng.choice([1, 3]),
            evaluation_parallel_to_training=True,
            evaluation_duration=rng.choice([5, "auto"]),
            evaluation_config=rng.choice([None, {"num_gpus_per_env_runner": 1}]),
        )
    return config


def make_random_resources(rng):
    nodes = tuple(
        {
            "CPU": rng.choice([1, 2, 3, 8, 96]),
            "GPU": rng.choice([0, 0, 0.5, 1, 8]),
            "license": rng.choice([0, 3]),
        }
        for _ in range(rng.choice([1, 1, 3]))
    )
    return AvailableResources(nodes, local_gpus=rng.choice([None, 0, 1]))


def count_samples_per_round(config):
    return max(config.num_env_runners, 1) * config.num_envs_per_env_runner * config.get_rollout_fragment_length()


@pytest.mark.parametrize("seed", range(5))
def test_scaled_config_is_schedulable_valid_equivalent_and_maximal(seed):
    rng, scaled_count = random.Random(seed), 0
    for _ in range(80):
        config, available = make_random_config(rng), make_random_resources(rng)
        changes = compute_scaled_settings(config, available)
        scaled = ConfigView(config).copy_with_changes(changes).config
        assert is_schedulable(scaled, available)
        assert bool(changes) != is_schedulable(config, available)
        assert compute_scaled_settings(scaled, available) == {}
        validate_config(scaled)
        assert scaled.total_train_batch_size == config.total_train_batch_size
        for request in get_resource_requests(scaled, under_tune=available.local_gpus is None):
            assert all(
                request.count * amount <= sum(node[name] for node in available.nodes) + 1e-6
                for name, amount in request.resources_per_actor.items()
            )
        if isinstance(config, SACConfig):
            assert count_samples_per_round(scaled) == count_samples_per_round(config)
            assert calculate_rr_weights(scaled) == calculate_rr_weights(config)
        counts = {key: scaled.get(key) for key in ACTOR_COUNT_SETTINGS}
        for key in ACTOR_COUNT_SETTINGS:
            assert counts[key] <= config.get(key)
            larger = counts | {key: counts[key] + 1}
            if (
                counts[key] < config.get(key)
                and compute_compensation(config, larger, ()) is not None
                and key != "num_learners"
            ):
                assert not is_schedulable(ConfigView(scaled).copy_with_changes(larger), available)
        if changes:
            scaled_count += 1
    assert 20 < scaled_count < 80


@pytest.mark.parametrize("seed", range(3))
def test_fixed_setting_is_never_changed(seed):
    rng = random.Random(seed)
    for _ in range(80):
        config, available = make_random_config(rng), make_random_resources(rng)
        fixed_settings = set(rng.sample([*ACTOR_COUNT_SETTINGS, "num_gpus_per_learner", "num_envs_per_env_runner"], 2))
        try:
            changes = compute_scaled_settings(config, available, fixed_settings)
        except ConfigError as error:
            assert "needs" in str(error)
        else:
            assert not changes.keys() & fixed_settings
            assert is_schedulable(ConfigView(config).copy_with_changes(changes), available)


def make_cpu_resources(count):
    return AvailableResources(({"CPU": count},), local_gpus=0)


def test_envs_per_runner_increase_only_for_supported_envs():
    config = SACConfig().env_runners(num_env_runners=10)
    assert compute_scaled_settings(config.environment("Pendulum-v1"), make_cpu_resources(3)) == {
        "num_env_runners": 2,
        "num_envs_per_env_runner": 5,
    }
    assert compute_scaled_settings(config.environment(envs.Walk), make_cpu_resources(3)) == {
        "num_env_runners": 2,
        "rollout_fragment_length": 5,
    }
    assert compute_scaled_settings(PPOConfig().env_runners(num_env_runners=10), make_cpu_resources(3)) == {
        "num_env_runners": 3
    }


def test_fewer_learners_preserve_total_batch_and_minibatch_sizes():
    config = PPOConfig().env_runners(num_env_runners=0).learners(num_learners=4, num_gpus_per_learner=1)
    config.training(train_batch_size_per_learner=100, minibatch_size=10)
    assert compute_scaled_settings(config, AvailableResources(({"CPU": 8, "GPU": 2},), local_gpus=2)) == {
        "num_learners": 2,
        "_train_batch_size_per_learner": 200,
        "minibatch_size": 20,
    }


def test_learner_requests_remaining_gpu_fraction():
    config = PPOConfig().env_runners(num_env_runners=0).learners(num_learners=1, num_gpus_per_learner=1)
    assert compute_scaled_settings(config, AvailableResources(({"CPU": 8, "GPU": 0.5},), local_gpus=1)) == {
        "num_gpus_per_learner": 0.5
    }


def test_actor_request_is_limited_to_one_node():
    config = PPOConfig().env_runners(num_env_runners=1, num_cpus_per_env_runner=4)
    assert compute_scaled_settings(config, AvailableResources(({"CPU": 3}, {"CPU": 3}), local_gpus=0)) == {
        "num_cpus_per_env_runner": 3
    }


@pytest.mark.parametrize(("learner_count", "learner_gpus", "gpu_count"), [(1, 0, 0), (0, 1, 0), (2, 1, 1)])
def test_scaled_impala_learner_passes_rllibs_validation(learner_count, learner_gpus, gpu_count):
    config = IMPALAConfig().environment("CartPole-v1").env_runners(num_env_runners=0)
    config.api_stack(enable_rl_module_and_learner=True, enable_env_runner_and_connector_v2=True)
    config.learners(num_learners=learner_count, num_gpus_per_learner=learner_gpus)
    changes = compute_scaled_settings(config, AvailableResources(({"CPU": gpu_count, "GPU": gpu_count},), 0))
    assert changes.keys() & {"num_learners", "num_gpus_per_learner"}
    vars(config).update(changes)
    validate_config(config)
