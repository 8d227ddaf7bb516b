"""The experimental Learner stacks before Ray 2.39, which are the default of some algorithms."""

import pytest
from support.installed import RAY_MINOR
from support.policy_scenarios import make_ppo_config, write_offline_episodes
from support.training import build_algorithm, hash_weights

import rllib_restore_fix
from rllib_restore_fix import ConfigError, compat, from_checkpoint

pytestmark = [pytest.mark.old_ray, pytest.mark.usefixtures("cluster")]

OFF_POLICY = {"num_steps_sampled_before_learning_starts": 4, "min_sample_timesteps_per_iteration": 8}
SETTINGS = {
    "PPO": {"env": "CartPole-v1", "train_batch_size": 128},
    "SAC": {"env": "Pendulum-v1", **OFF_POLICY},
    "DQN": {"env": "CartPole-v1", **OFF_POLICY},
    "BC": {"env": "Pendulum-v1", "train_batch_size": 20},
}
EXPERIMENTAL_DEFAULTS = {"PPO": range(7, 9), "BC": range(8, 34), "SAC": [38], "DQN": [38]}


@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize("name", [name for name, minors in EXPERIMENTAL_DEFAULTS.items() if RAY_MINOR in minors])
def test_an_experimental_default_runs_on_the_policy_stack(name, as_dict, tmp_path):
    algorithm_class = getattr(rllib_restore_fix, f"Restorable{name}")
    settings = SETTINGS[name] | {"num_workers": 0, "min_time_s_per_iteration": 0}
    if name == "BC":
        settings["input"] = write_offline_episodes()
    algorithm = algorithm_class(
        settings if as_dict else algorithm_class.get_default_config().update_from_dict(settings)
    )
    initial_weights = hash_weights(algorithm)
    algorithm.train()
    algorithm.save(tmp_path)
    assert algorithm.learner_group is None
    assert hash_weights(from_checkpoint(tmp_path, strict=True)) == hash_weights(algorithm) != initial_weights


def test_a_selected_experimental_stack_is_refused_with_the_setting_that_disables_it():
    config = make_ppo_config()
    compat.switch_stack(config, learner_stack=True)
    config[compat.SETTING_NAMES.get("num_learners", "num_learners")] = 1
    with pytest.raises(ConfigError, match="experimental Learner stack") as error:
        build_algorithm(config)
    remedy = str(error.value).partition("Policy stack with ")[2].rpartition(", or install")[0]
    algorithm = build_algorithm(eval(remedy, {"config": config}))
    assert algorithm.learner_group is None
