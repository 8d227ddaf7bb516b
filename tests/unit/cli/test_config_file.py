"""Parsing and validation of YAML config files."""

import pytest
from support.config_files import SMALL_SAC

from rllib_restore_fix import ConfigError
from rllib_restore_fix.cli.config_file import read_experiment
from rllib_restore_fix.config.fingerprint import fingerprint_settings


@pytest.fixture
def config_file(tmp_path):
    (tmp_path / "sac.yaml").write_text(SMALL_SAC)
    return tmp_path / "sac.yaml"


def write_and_read_experiment(file, content):
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_experiment(file, {})


@pytest.mark.parametrize(
    "rewrite_text",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("3e-4", "0.0003").replace("1e3", "1_000").replace(": 24", ": 024"),
        lambda text: text.replace("num_workers: 0", "env_runners: {num_rollout_workers: 0}"),
        lambda text: text.replace("algorithm: SAC", "run: sac").replace("seed: 3", "config: {seed: 3, lr: None}"),
        lambda text: text.replace("replay_buffer_config.capacity", "buffer_size").replace("model_config", "model"),
    ],
)
def test_encoding_and_setting_aliases_do_not_change_config(config_file, rewrite_text):
    expected = fingerprint_settings(write_and_read_experiment(config_file, SMALL_SAC).config)
    assert fingerprint_settings(write_and_read_experiment(config_file, rewrite_text(SMALL_SAC)).config) == expected


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("actor_lr", "actor_rl", "Did you mean 'actor_lr'"),
        ("fcnet_hiddens", "fcnet_hidden", "Did you mean 'fcnet_hiddens'"),
        (".capacity", ".capasity", "Did you mean 'capacity'"),
        ("SAC", "SACC", "Did you mean 'SAC'"),
        ("algorithm", "algoritm", "Did you mean 'algorithm'"),
        ("Pendulum-v1", "Pendlum-v1", "Did you mean 'Pendulum-v1'"),
        ("3e-4", "0,0003", "actor_lr must be a number"),
        ("seed: 3", "seed: 3\nseed: 4", "line 4 sets 'seed' a second time"),
        ("seed: 3", "num_env_runners: 2", "the same setting"),
        ("seed: 3", "lr: 1e-3", "RLlib rejects"),
        ("seed: 3", "seed:\xa03", "Replace its non-breaking spaces"),
        ("seed: 3", "\tseed: 3", "line 3"),
        ("seed: 3", "env_config: " + "[" * 500, "nested more than"),
        (
            "seed: 3",
            "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(20)),
            "more than 100,000",
        ),
        ("seed: 3", "env_config: &loop {a: *loop}", "more than 100,000"),
        ("seed: 3", "x: [" + "1," * 500_000 + "]", "more than 100,000"),
        ("seed: 3", "#" * (1 << 20), "larger than the limit"),
    ],
    ids=lambda text: text[:20],
)
def test_invalid_config_error_names_cause(config_file, old, new, message):
    with pytest.raises(ConfigError, match=message):
        write_and_read_experiment(config_file, SMALL_SAC.replace(old, new))
