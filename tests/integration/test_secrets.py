"""Secrets in a config are redacted in all readable output, but restored and compared with their real values."""

import json
import logging
import traceback

import numpy as np
import pytest
from support import envs, policy_scenarios
from support.commands import run_cli
from support.installed import IS_OLD_RAY
from support.training import train_and_save

from rllib_restore_fix import ConfigError, RestoreError, SaveError, from_checkpoint, load_policy

pytestmark = [pytest.mark.any_ray, pytest.mark.usefixtures("cluster")]
SECRET_PREFIX = "PLACEHOLDER"
OLD_PASSWORD, NEW_PASSWORD = f"{SECRET_PREFIX}-old", f"{SECRET_PREFIX}-new"
ENV_CONFIG = {"database": {"password": OLD_PASSWORD}, "server": f"grpc://user:{SECRET_PREFIX}-uri@127.0.0.1"}
PASSWORD_KEY = "env_config.database.password"


@pytest.mark.parametrize("stack", ["policy"] if IS_OLD_RAY else ["policy", "learner"])
def test_secrets_are_redacted_in_all_output_but_restored_and_compared(tmp_path, caplog, stack):
    caplog.set_level(logging.INFO, "rllib_restore_fix")
    if stack == "learner":
        from support.scenarios import make_ppo_config

        config = make_ppo_config(envs.Walk, ENV_CONFIG)
    else:
        config = policy_scenarios.make_ppo_config(env=envs.Walk, env_config=ENV_CONFIG)
    first, second = tmp_path / "first", tmp_path / "second"
    train_and_save(config, first, 1)

    unchanged = from_checkpoint(first)
    assert unchanged.config.env_config == ENV_CONFIG
    assert unchanged.restore_report.exact

    changed = from_checkpoint(first, overrides={PASSWORD_KEY: NEW_PASSWORD})
    changed.save(second)
    assert changed.config.env_config["database"]["password"] == NEW_PASSWORD
    (change,) = changed.restore_report.changes
    assert change.key == PASSWORD_KEY and change.old != change.new
    assert list(json.loads(run_cli("diff", first, second, "--json"))["config"]) == [PASSWORD_KEY]
    assert PASSWORD_KEY in caplog.text

    with pytest.raises(ConfigError, match="env_confg") as error:
        from_checkpoint(first, overrides={"env_confg.password": NEW_PASSWORD})
    outputs = {
        "manifest": (first / "full_state.json").read_text() + (second / "full_state.json").read_text(),
        "inspect": run_cli("inspect", second) + run_cli("inspect", second, "--json"),
        "diff": run_cli("diff", first, second) + run_cli("diff", first, second, "--json"),
        "report": str(changed.restore_report) + repr(changed.restore_report),
        "log": caplog.text,
        "error": "".join(traceback.format_exception(error.value)),
    }
    assert [name for name, text in outputs.items() if SECRET_PREFIX in text] == []


def test_a_password_in_a_uri_is_redacted_in_tracebacks(tmp_path):
    algorithm = train_and_save(policy_scenarios.make_ppo_config(), tmp_path, 0)
    uri = f"unsupported://user:{OLD_PASSWORD}@127.0.0.1/run"
    for function in (algorithm.save, algorithm.restore, from_checkpoint):
        with pytest.raises((ConfigError, RestoreError, SaveError), match=r"127\.0\.0\.1/run") as error:
            function(uri)
        assert SECRET_PREFIX not in "".join(traceback.format_exception(error.value))


def test_load_policy_requests_only_the_redacted_values_that_inference_needs(tmp_path):
    model = policy_scenarios.SMALL | {"custom_model_config": {"api_key": OLD_PASSWORD}}
    config = policy_scenarios.make_ppo_config(env=envs.Walk, env_config=ENV_CONFIG, model=model)
    checkpoint, export = tmp_path / "checkpoint", tmp_path / "policy.safetensors"
    train_and_save(config, checkpoint, 0)
    run_cli("export", checkpoint, export)
    with pytest.raises(ConfigError, match=r"stores model\.custom_model_config\.api_key in redacted form.*overrides="):
        load_policy(export)
    policy = load_policy(export, overrides={"model.custom_model_config.api_key": OLD_PASSWORD})
    assert policy.backend.policy.config["model"]["custom_model_config"] == {"api_key": OLD_PASSWORD}
    assert policy.act(np.ones(2)) == load_policy(checkpoint).act(np.ones(2))
