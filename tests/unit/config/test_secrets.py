"""Redaction of a config's secrets in values and messages."""

import pytest
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.policy.policy import PolicySpec

from rllib_restore_fix.config.secrets import redact_config_values, redact_setting

pytestmark = pytest.mark.any_ray
SECRET = "PLACEHOLDER"


def make_config(**env_config):
    config = AlgorithmConfig()
    config.env_config = env_config
    return config


def make_marker(secret):
    return redact_setting(secret, ["password"])


@pytest.mark.parametrize("key_path", [("password",), ("env_config", "credentials", "hosts", 0)])
def test_value_is_redacted_if_any_key_in_its_path_is_secret(key_path):
    assert redact_setting(SECRET, key_path).startswith("<redacted:")


def test_only_secret_items_are_redacted_under_public_key_path():
    value = {"api_key": SECRET, "size": 3}
    assert redact_setting(value, ["env_config"]) == {"api_key": make_marker(SECRET), "size": 3}
    assert value["api_key"] == SECRET


@pytest.mark.parametrize("env_config", [{"api_key": SECRET}, {"credentials": [{"name": SECRET}]}])
def test_secret_that_is_quoted_without_its_key_is_redacted(env_config):
    config = make_config(name="CartPole", **env_config)
    assert redact_config_values(f"CartPole rejected {SECRET}.", config) == f"CartPole rejected {make_marker(SECRET)}."


def test_secrets_of_policy_specs_and_nested_configs_are_redacted():
    config = make_config()
    config.policies = {"p0": PolicySpec(config={"api_key": "FIRST"})}
    config.evaluation_config = make_config(password="SECOND")
    assert redact_config_values("FIRST, SECOND", config) == f"{make_marker('FIRST')}, {make_marker('SECOND')}"


def test_secret_that_contains_another_is_redacted_entirely():
    config = make_config(api_key=SECRET, password=f"{SECRET}_SUFFIX")
    assert redact_config_values(f"{SECRET}_SUFFIX", config) == make_marker(f"{SECRET}_SUFFIX")


def test_short_secret_does_not_replace_unrelated_text():
    assert redact_config_values("Ray 2.61", make_config(api_key="2")) == "Ray 2.61"


def test_uri_credentials_that_are_not_in_config_are_redacted():
    assert SECRET not in redact_config_values(f"Cannot open s3://user:{SECRET}@bucket", make_config())


def test_cyclic_config_is_traversed_once():
    config = make_config(api_key=SECRET)
    config.env_config["parent"] = config
    assert redact_config_values(SECRET, config) == make_marker(SECRET)
