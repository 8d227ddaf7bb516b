"""No command prints or exports a secret."""

import json
import pickle
import shutil

import numpy as np
import pytest
from support.commands import invoke_cli

from rllib_restore_fix import ConfigError, read_checkpoint
from rllib_restore_fix.cli.commands.evaluate import override_env_config
from rllib_restore_fix.cli.commands.upgrade import format_summary
from rllib_restore_fix.cli.config_file import require_unredacted_settings
from rllib_restore_fix.report import RestoreReport
from rllib_restore_fix.storage.location import Location
from rllib_restore_fix.storage.manifest import MANIFEST, Manifest

SECRET = "PLACEHOLDER"


def make_settings(suffix):
    env_config = {"api_key": SECRET + suffix, "db": {"password": SECRET}, "data": f"s3://user:{SECRET}@bucket", "n": 3}
    return {"env": f"https://user:{SECRET}@host/env", "env_config": env_config}


def write_stock_checkpoint(directory, suffix, fixtures=None):
    spec = {"config": make_settings(suffix), "policy_class": None, "observation_space": None, "action_space": None}
    directory.mkdir()
    state = {"weights": {"_logits._model.0.weight": np.eye(2)}, "policy_spec": spec}
    (directory / "policy_state.pkl").write_bytes(pickle.dumps(state))
    return directory


def write_released_checkpoint(directory, suffix, fixtures):
    """Copy a format fixture, and add secrets to its manifest unredacted, as the first release stored them."""
    shutil.copytree(min(fixtures.glob(f"format-1-ray2.61-python3.13/**/{MANIFEST}")).parent, directory)
    manifest = Manifest.read(Location.resolve(directory / MANIFEST))
    manifest.info["settings"] |= make_settings(suffix)
    manifest.info["env"] = manifest.info["settings"]["env"]
    (directory / MANIFEST).write_bytes(manifest.to_bytes())
    return directory


@pytest.mark.parametrize("write_checkpoint", [write_stock_checkpoint, write_released_checkpoint])
def test_inspect_and_diff_redact_secrets_and_detect_their_changes(write_checkpoint, fixtures, tmp_path):
    first, second = (write_checkpoint(tmp_path / name, name, fixtures) for name in ("first", "second"))
    for arguments in (["inspect", first], ["diff", first, second]):
        for options in ([], ["--json"]):
            result = invoke_cli(*arguments, *options)
            assert result.exit_code == 0
            assert "<redacted:" in result.output
            assert SECRET not in result.output
    assert json.loads(invoke_cli("inspect", first, "--json").output)["settings"]["env_config"]["n"] == 3
    assert list(json.loads(invoke_cli("diff", first, second, "--json").output)["config"]) == ["env_config.api_key"]


def test_an_export_contains_no_secret_and_requests_overrides(tmp_path):
    checkpoint, export = write_stock_checkpoint(tmp_path / "stock", ""), tmp_path / "policy.safetensors"
    assert invoke_cli("export", checkpoint, export).exit_code == 0
    assert SECRET.encode() not in export.read_bytes()
    assert read_checkpoint(checkpoint).config == make_settings("")

    record = read_checkpoint(export)
    env_config = record.config["env_config"]
    with pytest.raises(ConfigError, match=r"--set env_config\.api_key=\.\.\. --set env_config\.db\.password=\.\.\."):
        require_unredacted_settings(record, {"env_config": env_config})
    for key in ("api_key", "db.password", "data"):
        env_config = override_env_config(env_config, key, "value")
    require_unredacted_settings(record, {"env_config": env_config})


def test_the_upgrade_summary_redacts_dropped_settings():
    dropped = {"logger_config": repr(make_settings("")), "horizon": "200"}
    summary = format_summary(RestoreReport("old", 1), Location.resolve("new"), [], dropped)
    assert SECRET not in summary
    assert "dropped setting: horizon = 200" in summary


@pytest.mark.parametrize(
    "arguments",
    [
        [f"env_config.api_key:{SECRET}"],
        [f"env_config.api_key {SECRET}"],
        ["env_config.api_key", SECRET],
        [f"={SECRET}"],
        *([f"env_config.api_key={prefix}{SECRET}"] for prefix in ("[", "*", "!", "'", "@", "!!int ", "!!bool ")),
    ],
)
def test_an_invalid_set_option_is_not_echoed(tmp_path, arguments):
    result = invoke_cli("evaluate", tmp_path, "--set", *arguments)
    assert result.exit_code == 1
    assert "--set" in result.output
    assert SECRET.lower() not in result.output.lower()


@pytest.mark.parametrize("value", [f"{SECRET}: x", f"'{SECRET}", f"*{SECRET}", f"!{SECRET}", f"@{SECRET}"])
def test_a_yaml_error_has_the_line_number_without_the_line(tmp_path, value):
    (tmp_path / "config.yaml").write_text(f"algorithm: PPO\nenv_config:\n  api_key: {value}\n")
    result = invoke_cli("run", tmp_path / "config.yaml", "--dir", tmp_path / "run", "--iterations", 1)
    assert result.exit_code == 1
    assert "line 3" in result.output
    assert SECRET not in result.output


@pytest.mark.parametrize("assignment", [f"env_config.api_key={SECRET}", f"env_config=api_key:{SECRET}"])
def test_an_error_that_quotes_an_override_is_redacted(tmp_path, assignment):
    result = invoke_cli("evaluate", tmp_path / SECRET, "--set", assignment)
    assert "does not exist" in result.output
    assert SECRET not in result.output
