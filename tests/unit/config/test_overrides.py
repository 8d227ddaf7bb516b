"""Overrides applied to a config, without building an algorithm."""

import pytest
from support.scenarios import make_ppo_config, make_sac_config

from rllib_restore_fix import ConfigError
from rllib_restore_fix.config.overrides import apply_overrides


@pytest.mark.parametrize(
    ("overrides", "attribute", "value"),
    [
        ({"num_workers": 3}, "num_env_runners", 3),
        ({"rollouts.num_rollout_workers": 3, "num_env_runners": 3}, "num_env_runners", 3),
        ({"num_envs_per_worker": 2}, "num_envs_per_env_runner", 2),
        ({"num_gpus": 0.5}, "num_gpus_per_learner", 0.5),
        (lambda config: config.resources(num_gpus=0.5), "num_gpus_per_learner", 0.5),
        (lambda config: setattr(config, "sgd_minibatch_size", 20), "minibatch_size", 20),
        ({"train_batch_size": 90}, "total_train_batch_size", 90),
        (lambda config: config.training(train_batch_size=90), "total_train_batch_size", 90),
        ({"lambda": 0.5}, "lambda_", 0.5),
        ({"gamma": "0.5", "seed": "7"}, "gamma", 0.5),
        ({"lr_schedule": None}, "lr", 1e-3),
        ({"evaluation_config.num_envs_per_worker": 2}, "evaluation_config", {"num_envs_per_env_runner": 2}),
    ],
)
def test_old_and_new_setting_names_are_equivalent(overrides, attribute, value):
    assert getattr(apply_overrides(make_ppo_config(), overrides)[0], attribute) == value


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"num_env_runner": 1}, "Did you mean 'num_env_runners'"),
        (lambda config: setattr(config, "clip_parm", 1), "Did you mean 'clip_param'"),
        ({"evaluation_config": {"explor": False}}, "Did you mean 'explore'"),
        ({"num_env_runners": -1}, "non-negative integer"),
        ({"num_env_runners": 1.5}, "non-negative integer"),
        ({"lr": "fast"}, "must be a number"),
        ({"observation_filter": "MeanStdFilter"}, "Only RLlib.s Policy stack"),
        ({"algorithm_config_overrides_per_module.p7.lr": 1}, "no key .p7."),
        ({"lr.actor": 1}, "must be a number"),
        ({"env_config": 3}, "must be a mapping"),
        (["lr"], "must be a dict or a function"),
        (lambda config: 3, "must return the config"),
    ],
)
def test_invalid_override_error_names_cause(overrides, message):
    with pytest.raises(ConfigError, match=message):
        apply_overrides(make_ppo_config(), overrides)


def test_existing_config_values_do_not_fail_override_validation():
    config = make_sac_config().training(target_entropy=-1).rl_module(model_config={"custom_key": 1})
    overridden, _ = apply_overrides(config, {"target_entropy": -2, "model_config.fcnet_activation": "relu"})
    assert (overridden.target_entropy, overridden.model_config["custom_key"]) == (-2, 1)


def test_override_function_fixes_count_that_it_sets_to_current_value():
    config, fixed_settings = apply_overrides(make_ppo_config(), lambda config: config.env_runners(num_env_runners=0))
    assert fixed_settings == {"num_env_runners"}
    assert type(config.num_learners) is int


def test_override_function_can_set_one_count_from_another():
    config, fixed_settings = apply_overrides(
        make_ppo_config(), lambda config: config.env_runners(num_env_runners=config.num_epochs)
    )
    assert (config.num_env_runners, type(config.num_env_runners), fixed_settings) == (2, int, {"num_env_runners"})
