"""Python files that define `config` and `stop`."""

import pytest
from support.config_files import PPO_SCRIPT

from rllib_restore_fix import ConfigError
from rllib_restore_fix.cli.config_file import read_experiment
from rllib_restore_fix.manager.stop_conditions import ITERATION, MEAN_RETURN, STEPS, StopCondition

EXAMPLE_SCRIPT = """\
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.examples.utils import add_rllib_example_script_args

parser = add_rllib_example_script_args(default_reward=450.0, default_timesteps=3000, default_iters=7)
parser.set_defaults(num_env_runners=3)
args = parser.parse_args()
config = PPOConfig().environment("CartPole-v1")
"""


@pytest.fixture
def read_script(tmp_path):
    def write_and_read(text, name=None, **overrides):
        (tmp_path / "experiment.py").write_text(text, encoding="utf-8-sig", newline="\r\n")
        return read_experiment(tmp_path / "experiment.py", overrides, name)

    return write_and_read


def test_config_and_stop_are_read_without_running_the_main_block(read_script):
    experiment = read_script(PPO_SCRIPT, gamma=0.5)
    assert (experiment.config.env, experiment.config.lr, experiment.config.gamma) == ("short-cartpole", 0.001, 0.5)
    assert experiment.options.stop_conditions == [StopCondition(ITERATION, 2)]
    assert not experiment.is_search


def test_stop_is_optional(read_script):
    assert read_script(PPO_SCRIPT.replace("stop =", "unused =")).options.stop_conditions == []


def test_defaults_of_the_example_parser_are_used(read_script):
    experiment = read_script(EXAMPLE_SCRIPT)
    assert experiment.config.num_env_runners == 3
    expected = {StopCondition(ITERATION, 7), StopCondition(STEPS, 3000), StopCondition(MEAN_RETURN, 450)}
    assert set(experiment.options.stop_conditions) == expected


def test_search_space_is_kept_unless_it_is_overridden(read_script):
    text = PPO_SCRIPT.replace("lr=0.001", "lr=tune.grid_search([0.1, 0.2]), gamma=tune.uniform(0.8, 0.9)")
    param_space = read_script(text).param_space
    assert (param_space["lr"], param_space["gamma"].upper) == ({"grid_search": [0.1, 0.2]}, 0.9)
    assert not read_script(text, lr=0.3, gamma=0.5).is_search


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("settings = {}", r"must define a global such as `config = PPOConfig\(\)`, but does not"),
        ("config = {}", "but it is a dict"),
        ("\nconfig = 1 / 0", "line 2, raised ZeroDivisionError"),
        ("config = (", "raised SyntaxError"),
        (PPO_SCRIPT.replace('{"training_iteration": 2}', "2"), "stop must be a mapping"),
    ],
    ids=lambda text: text[:20],
)
def test_invalid_script_error_names_cause(read_script, text, message):
    with pytest.raises(ConfigError, match=message):
        read_script(text)


def test_script_has_no_named_experiments(read_script):
    with pytest.raises(ConfigError, match="Remove --experiment"):
        read_script(PPO_SCRIPT, "first")
