"""`audit_resume` and `rllib-restore audit`."""

import ast
import os
import re
import time

import pytest
from ray.rllib.algorithms.callbacks import DefaultCallbacks
from support import envs, injected_state
from support.commands import invoke_cli, run_cli_expecting_error
from support.scenarios import make_ppo_config, make_sac_config, map_agent_to_module

from rllib_restore_fix import ConfigError, RestorableSAC, RestoreError, audit_resume

SHORT_RUN = {"before": 1, "after": 1}
DQN_YAML = """
algorithm: DQN
env: CartPole-v1
seed: 1
min_time_s_per_iteration: 0
min_sample_timesteps_per_iteration: 20
num_steps_sampled_before_learning_starts: 50
model_config: {fcnet_hiddens: [8]}
"""


@pytest.fixture(scope="module")
def injected_state_report(cluster):
    return audit_resume(injected_state.make_config(), before=2, after=2)


@pytest.mark.parametrize(
    ("path", "saved"),
    [
        (r"env_runner\.0\._callbacks\[0\]\.episodes", "9"),
        (r"env_runner\.0\.env.*\.laps", "10"),
        (r"env_runner\.0\.env.*\.rewards", "120"),
        (r"learner\.0\._learner_connector\.connectors\[\d\]\.calls", "2"),
        (r"learner\.0\.losses", "10"),
    ],
)
def test_injected_counter_is_reported_with_saved_and_restored_values(injected_state_report, path, saved):
    assert injected_state_report.verdict == "lost state" and not injected_state_report
    (loss,) = [loss for loss in injected_state_report.lost if re.fullmatch(path, loss.path)]
    assert (loss.saved, loss.restored) == (saved, "0")
    assert f"{loss.path}: {saved} → 0" in str(injected_state_report)


def test_suggested_checkpoint_attributes_make_the_resume_exact(injected_state_report):
    declarations = dict(re.findall(r"Fix: in (\w+), .*checkpoint_attributes = (.*)", str(injected_state_report)))
    assert declarations.keys() == {"Callback", "Env", "Wrapper", "Connector", "Learner"}
    attributes = {name: ast.literal_eval(declaration) for name, declaration in declarations.items()}
    report = audit_resume(injected_state.make_config(attributes), before=2, after=2)
    assert report.exact, report
    assert report.before_save + report.after_restore == report.uninterrupted


class GlobalStateCallback(DefaultCallbacks):
    """Changes rewards by a counter in an environment variable. Its attributes are not training state."""

    checkpoint_exclude = ("timestamp", "cache")

    def on_episode_step(self, *, episode, **kwargs):
        self.timestamp, self.cache = time.time(), 1
        os.environ["STEP_COUNT"] = str(int(os.environ.get("STEP_COUNT", 0)) + 1)
        episode.rewards.data[-1] += int(os.environ["STEP_COUNT"])


def test_global_state_is_reported_but_timestamps_and_ignored_attributes_are_not(cluster):
    report = audit_resume(
        make_ppo_config().callbacks(GlobalStateCallback), ignore=["GlobalStateCallback.cache"], **SHORT_RUN
    )
    assert [loss.path for loss in report.lost] == ["<outside the algorithm>"]
    assert "environment variable" in report.lost[0].fix


class HashOrderEnv(envs.TakingTurns):
    def step(self, actions):
        self.total += next(iter(set(self.agents))) == "left"
        return super().step(actions)


def test_hash_order_is_reported_as_the_cause(cluster, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED")
    config = make_ppo_config(HashOrderEnv).multi_agent(
        policies=["pleft", "pright"], policy_mapping_fn=map_agent_to_module
    )
    report = audit_resume(config, **SHORT_RUN)
    assert report.verdict == "not repeatable"
    assert report.causes == ["the order of agents or policies follows their names' hashes: set PYTHONHASHSEED=0"]


@pytest.fixture
def dqn_file(tmp_path):
    (tmp_path / "dqn.yaml").write_text(DQN_YAML)
    return tmp_path / "dqn.yaml"


def test_command_trains_until_learning_starts_and_exits_with_0_if_exact(cluster, dqn_file):
    result = invoke_cli("audit", dqn_file, "--before", 1, "--after", 1)
    assert (result.exit_code, result.stdout.partition(",")[0]) == (0, "Exact: restored at iteration 3")


def test_command_reports_missing_seed_and_timed_iterations_and_exits_with_4(cluster, dqn_file):
    nondeterministic_options = ["--set", "seed=null", "--set", "min_time_s_per_iteration=0.1"]
    result = invoke_cli("audit", dqn_file, "--before", 1, "--after", 1, *nondeterministic_options)
    assert result.exit_code == 4, result.output
    assert "there is no seed" in result.stdout and "iterations are timed" in result.stdout


def test_command_reports_and_plots_stock_buffer_loss_and_exits_with_3(cluster, dqn_file, tmp_path):
    result = invoke_cli("audit", dqn_file, "--stock", "--after", 1, "--plot", tmp_path / "curves.svg")
    assert result.exit_code == 3, result.output
    assert "algorithm.0.local_replay_buffer" in result.stdout and "restorable(DQN)" in result.stdout
    assert "stock RLlib does not seed its replay buffer" in result.stdout
    assert "Saved and restored" in (tmp_path / "curves.svg").read_text()


class CrashingEnv(envs.Walk):
    def step(self, action):
        raise OSError("the simulator is unavailable")


def test_failed_run_raises_with_its_cause(cluster):
    with pytest.raises(RestoreError, match=r"(?s)Training, saving .* failed.*the simulator is unavailable"):
        audit_resume(make_ppo_config(CrashingEnv), **SHORT_RUN)


def test_invalid_arguments_are_rejected_before_training(dqn_file):
    class CustomSAC(RestorableSAC):
        pass

    assert ".png, .svg or .pdf" in run_cli_expecting_error("audit", dqn_file, "--plot", "curves.txt")
    with pytest.raises(ConfigError, match="cannot be audited as plain RLlib"):
        audit_resume(make_sac_config(), CustomSAC, stock=True)
    with pytest.raises(ConfigError, match="not registered"):
        audit_resume(make_sac_config("Pendulum-v99"))
    with pytest.raises(ConfigError, match="takes an AlgorithmConfig"):
        audit_resume({"env": "Pendulum-v1"})
