"""A script is edited between the save and the restore."""

import json
import subprocess
import sys

import pytest
from support.processes import build_environment

ENV = """
import json, os, signal, sys
import gymnasium as gym, numpy as np
from ray import tune
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.multi_agent_env import make_multi_agent
from rllib_restore_fix import FullStateCallback, RestorablePPO, Tuner, from_checkpoint

class Env(gym.Env):
    observation_space = gym.spaces.Box(-1, 1, (1,), np.float32)
    action_space = gym.spaces.Discrete(2)
    def __init__(self, config): self.config = config
    def reset(self, *, seed=None, options=None): return np.zeros(1, "f"), {}
    def step(self, action): return np.zeros(1, "f"), 10.0 * VERSION + self.config["reward_fn"](), True, False, {}

def compute_reward(): return VERSION

config = PPOConfig().environment(Env, env_config={"reward_fn": compute_reward}).env_runners(num_env_runners=0)
config.training(train_batch_size_per_learner=20, minibatch_size=20, num_epochs=1)
directory = sys.argv[1]
"""
LEAGUE = """
config.environment(make_multi_agent(lambda env_config: Env(env_config))).env_runners(num_env_runners=1)
config.multi_agent(policies={"p0", "p1", "p2"}, policy_mapping_fn=lambda agent_id, episode, **kwargs: "p0")
if sys.argv[2] == "save":
    def REMOVED(): pass
    config.env_config["removed"] = REMOVED
    algorithm = RestorablePPO(config)
    mapping = lambda agent, *args, **kwargs: "pVERSION"
    algorithm.config["policy_mapping_fn"] = mapping
    algorithm.env_runner_group.foreach_env_runner(lambda each: each.config.__setitem__("policy_mapping_fn", mapping))
    algorithm.train(), algorithm.save(directory)
else:
    algorithm = from_checkpoint(directory)
    report = algorithm.restore_report
    print("RESULT", json.dumps({
        "changes": [change.key for change in report.changes],
        "stored_code": report.stored_code,
        "modules": algorithm.env_runner_group.foreach_env_runner(lambda each: each.config.policy_mapping_fn(0, None)),
        "reward": algorithm.train()["env_runners"]["episode_return_max"],
    }))
"""
TUNE = """
class Recorder(tune.Callback):
    def on_trial_result(self, iteration, trials, trial, result, **info):
        print("RESULT", json.dumps([VERSION, result["env_runners"]["episode_return_max"]]))
        if sys.argv[2] == "save":
            os.kill(os.getpid(), signal.SIGTERM)
checkpoints = tune.CheckpointConfig(checkpoint_frequency=1)
if sys.argv[2] == "save":
    callbacks, stop = [FullStateCallback(), Recorder()], {"training_iteration": 5}
    run_config = tune.RunConfig("ppo", directory, callbacks=callbacks, stop=stop, checkpoint_config=checkpoints)
    tune.Tuner("PPO", param_space=config, run_config=run_config).fit()
elif sys.argv[2] == "stock":
    tune.Tuner.restore(f"{directory}/ppo", "PPO", param_space=config).fit()
else:
    Tuner.restore(f"{directory}/ppo", "PPO").fit()
"""


@pytest.fixture
def run_script(cluster, tmp_path):
    def run(source, version, step):
        script = tmp_path / "train.py"
        script.write_text((ENV + source).replace("VERSION", str(version)).replace("REMOVED", f"{step}_helper"))
        command = [sys.executable, script, tmp_path / "output", step]
        process = subprocess.run(command, env=build_environment(cluster), capture_output=True, text=True, timeout=300)
        assert process.returncode in (0, 143), process.stderr[-3000:]
        results = [line.removeprefix("RESULT") for line in process.stdout.splitlines() if line.startswith("RESULT")]
        return json.loads(results[-1]) if results else None

    return run


def test_from_checkpoint_runs_edited_code_in_every_process(run_script):
    run_script(LEAGUE, 1, "save")
    assert run_script(LEAGUE, 2, "restore") == {
        "changes": ["env_config.reward_fn"],
        "stored_code": ["__main__.save_helper"],
        "modules": ["p2", "p2"],
        "reward": 22.0,
    }


@pytest.mark.slow
@pytest.mark.parametrize("tuner", ["full_state", "stock"])
def test_tuner_restore_runs_edited_env_and_callback(run_script, tuner):
    assert run_script(TUNE, 1, "save") == [1, 11.0]
    assert run_script(TUNE, 2, tuner) == [2, 22.0]
