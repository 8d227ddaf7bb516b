"""`load_policy`, `evaluate` and `export`, compared with RLlib's runners."""

import gymnasium as gym
import imageio.v3 as imageio
import numpy as np
import onnxruntime
import pytest
import torch
import tree
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter
from support import envs, policy_scenarios, scenarios
from support.commands import run_cli, run_cli_expecting_error
from support.processes import run_in_new_process
from support.training import build_algorithm, train_and_save, train_iterations

from rllib_restore_fix import ConfigError, load_policy

pytestmark = pytest.mark.usefixtures("cluster")
LSTM = {"use_lstm": True, "lstm_cell_size": 8, "max_seq_len": 5}
# With bounds of [-1, 1], a missing rescaling would go undetected.
WIDE_ACTION_SPACE = gym.spaces.Box(-3, 5, (1,))
RECORDED_STEPS = []


class RecordedWalk(envs.NestedWalk):
    """Dict observations and a bounded Box for actions. Records each observation and its action."""

    def __init__(self, config=None):
        super().__init__(config)
        self.action_space = self.action_space if config.get("discrete") else WIDE_ACTION_SPACE

    def step(self, action):
        RECORDED_STEPS.append((self.steps, self.observe(), self.reward if self.steps else 0.0, action))
        observation, self.reward, *rest = super().step(action)
        return observation, self.reward, *rest


def make_flatten_and_filter_connectors(env, spaces, device):
    return [FlattenObservations(), MeanStdFilter()]


def add_connectors_and_model(config, **model):
    config.env_runners(env_to_module_connector=make_flatten_and_filter_connectors)
    return config.rl_module(model_config=scenarios.SMALL | model)


FILTERED = {"env": RecordedWalk, "observation_filter": "MeanStdFilter"}
DISCRETE = {"discrete": True}
CONFIGS = {
    "ppo_lstm": lambda: add_connectors_and_model(scenarios.make_ppo_config(RecordedWalk), **LSTM),
    "sac": lambda: add_connectors_and_model(scenarios.make_sac_config(RecordedWalk)),
    "dqn": lambda: add_connectors_and_model(scenarios.make_dqn_config(RecordedWalk, DISCRETE)),
    "policy_ppo_lstm": lambda: policy_scenarios.make_ppo_config(**FILTERED, model=policy_scenarios.SMALL | LSTM),
    "policy_ppo_lstm_with_rewards": lambda: policy_scenarios.make_ppo_config(**FILTERED, model=policy_scenarios.LSTM),
    "policy_sac": lambda: policy_scenarios.make_sac_config(**FILTERED),
    "policy_dqn": lambda: policy_scenarios.make_dqn_config(**FILTERED, env_config=DISCRETE),
}


def sample_runner_steps(algorithm):
    """Return the runner's greedy steps, with the filter frozen as in `load_policy`."""
    runner = algorithm.env_runner
    if hasattr(runner, "policy_map"):
        runner.get_policy().config["explore"] = False
        runner.get_policy().agent_connectors.in_eval()
        sample = runner.sample
    else:
        for connector in runner._env_to_module.connectors:
            connector._update_stats = False

        def sample():
            runner.sample(num_episodes=1, explore=False)

    RECORDED_STEPS.clear()
    while len(RECORDED_STEPS) < 40:
        sample()
    return RECORDED_STEPS[[step[0] for step in RECORDED_STEPS].index(0) :]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    directory, episodes = tmp_path_factory.mktemp("trained"), {}
    for name, config in CONFIGS.items():
        algorithm = train_and_save(config(), directory / name, 2)
        episodes[name] = sample_runner_steps(algorithm)
        algorithm.stop()
    return directory, episodes


def assert_acts_as_the_runner(policy, steps):
    actions = []
    for step, observation, reward, _ in steps:
        if step == 0:
            policy.reset()
        actions.append(policy.act(observation, reward))
    np.testing.assert_array_equal(actions, [step[3] for step in steps])
    assert policy.action_space.contains(actions[0])


@pytest.mark.parametrize("name", CONFIGS)
def test_greedy_act_returns_the_runners_actions_over_complete_episodes(trained, name):
    assert_acts_as_the_runner(load_policy(trained[0] / name), trained[1][name])


@pytest.mark.parametrize("name", ["ppo_lstm", "policy_ppo_lstm"])
def test_a_stock_checkpoint_acts_as_its_runner(tmp_path, name):
    stock = CONFIGS[name]().build_algo()
    stock.train()
    stock.save(str(tmp_path))
    assert_acts_as_the_runner(load_policy(tmp_path), sample_runner_steps(stock))


@pytest.mark.parametrize("name", ["ppo_lstm", "policy_ppo_lstm"])
def test_each_row_of_a_batch_is_a_separate_episode(trained, name):
    policy, steps = load_policy(trained[0] / name), trained[1][name]
    for first, second in zip(steps[:13], steps[13:26], strict=True):
        batch = tree.map_structure(lambda *leaves: np.stack(leaves), first[1], second[1])
        np.testing.assert_allclose(policy.act(batch), [first[3], second[3]], atol=1e-5)
    with pytest.raises(ConfigError, match="Expected an observation from Dict"):
        policy.act(np.zeros(3))


@pytest.mark.parametrize("name", [name for name in CONFIGS if "rewards" not in name])
def test_onnx_returns_the_runners_actions_from_raw_observations(trained, tmp_path, name):
    run_cli("export", trained[0] / name, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    inputs = session.get_inputs()
    state = [np.zeros((1, *item.shape[1:]), np.float32) for item in inputs if item.name.startswith("state_in")]
    for _, observation, _, expected in trained[1][name][:13]:
        input_values = [*(np.asarray(leaf)[None] for leaf in tree.flatten(observation)), *state]
        action, *state = session.run(None, {item.name: value for item, value in zip(inputs, input_values, strict=True)})
        np.testing.assert_allclose(action[0], expected, atol=1e-4)


@pytest.mark.parametrize("name", ["ppo_lstm", "sac", "policy_ppo_lstm", "policy_dqn"])
def test_a_safetensors_export_is_sufficient_for_inference(trained, tmp_path, name):
    run_cli("export", trained[0] / name, tmp_path / "policy.safetensors")
    assert_acts_as_the_runner(load_policy(tmp_path / "policy.safetensors"), trained[1][name])


@pytest.mark.parametrize(
    "config",
    [
        scenarios.LOCAL["dqn_multi_agent"],
        lambda: policy_scenarios.make_dqn_config(env=envs.TwoCartPoles, **policy_scenarios.make_two_agent_settings()),
    ],
)
def test_each_of_several_policies_loads_by_its_id(tmp_path, config):
    algorithm = train_and_save(config(), tmp_path, 2)
    observations = np.random.default_rng(0).normal(size=(200, 4)).astype(np.float32) * 3
    for name in ("p0", "p1"):
        if algorithm.config.enable_rl_module_and_learner:
            expected = algorithm.get_module(name).forward_inference({"obs": torch.tensor(observations)})["actions"]
        else:
            expected = algorithm.get_policy(name).compute_actions(observations, explore=False)[0]
        np.testing.assert_array_equal(load_policy(tmp_path, name).act(observations), expected)
    with pytest.raises(ConfigError, match="policy_id to one of: p0, p1"):
        load_policy(tmp_path)
    assert "(0: " in run_cli("evaluate", tmp_path, "--episodes", 1)


def act_without_cluster(directory):
    import ray

    actions = [load_policy(directory / name).act(np.zeros(4)) for name in ("modules", "policies")]
    return len(actions), ray.is_initialized()


def test_inference_needs_neither_a_cluster_nor_the_environment(tmp_path):
    def make_locally_registered_env(config):
        return gym.make("CartPole-v1")

    env = scenarios.register_env(make_locally_registered_env)
    train_and_save(scenarios.make_ppo_config(env), tmp_path / "modules", 1)
    train_and_save(policy_scenarios.make_ppo_config(env=env), tmp_path / "policies", 1)
    assert run_in_new_process(act_without_cluster, tmp_path) == (2, False)


def test_evaluate_prints_the_episode_returns_and_records_a_video(tmp_path, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    algorithm = build_algorithm(scenarios.make_ppo_config())
    train_iterations(algorithm, 1)
    algorithm.save(tmp_path / "run")
    policy, env = load_policy(tmp_path / "run"), gym.make("CartPole-v1")
    (observation, _), steps, done = env.reset(seed=4), 0, False
    while not done:
        observation, _, *ends, _ = env.step(policy.act(observation))
        steps, done = steps + 1, any(ends)
    for video in (tmp_path / "episode.gif", tmp_path / "episode.mp4"):
        output = run_cli("evaluate", tmp_path / "run", "--episodes", 1, "--seed", 4, "--video", video)
        assert f"episode 1: return {steps}.00, {steps} steps" in output
        assert len(list(imageio.imiter(video))) > 3
    assert "Did you mean 'CartPole-v1'" in run_cli_expecting_error(
        "evaluate", tmp_path / "run", "--set", "env=CartPol-v1"
    )
