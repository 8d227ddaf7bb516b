"""YAML files in the layout of RLlib's tuned examples."""

import re
from importlib.util import find_spec

import pytest
from ray.tune.search.variant_generator import generate_variants
from support.config_files import OLD_SAC_EXPERIMENT, SMALL_SAC
from support.installed import HAS_TENSORFLOW

from rllib_restore_fix import ConfigError, compat
from rllib_restore_fix.cli.config_file import read_experiment
from rllib_restore_fix.config.fingerprint import fingerprint_settings
from rllib_restore_fix.manager.stop_conditions import StopCondition


@pytest.fixture
def read_text(tmp_path):
    def write_and_read(content, name=None, **overrides):
        file = tmp_path / "experiment.yaml"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_experiment(file, overrides, name)

    return write_and_read


def make_text(settings="", keys="", run="PPO", env="CartPole-v1", name="trial"):
    return f"{name}: {{run: {run}, env: {env}, config: {{{settings}}}, {keys}}}\n"


def test_old_names_reach_the_current_settings(read_text):
    experiment = read_text(OLD_SAC_EXPERIMENT)
    config = experiment.config
    assert (config.env, config.env_config) == ("Pendulum-v1", {"max_episode_steps": 12})
    assert (config.q_model_config["fcnet_hiddens"], config.policy_model_config["fcnet_hiddens"]) == ([16], [8])
    assert config.replay_buffer_config["type"] == "MultiAgentReplayBuffer"
    assert config.replay_buffer_config["capacity"] == 1000
    assert (config.num_steps_sampled_before_learning_starts, config.rollout_fragment_length) == (20, 2)
    assert experiment.options.stop_conditions == [
        StopCondition("episode_reward_mean", -0.5),
        StopCondition("timesteps_total", 72),
    ]
    assert "Dropped settings that no longer have any effect: no_done_at_end." in experiment.notes
    assert not experiment.is_search


@pytest.mark.parametrize(
    "rewrite_text",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: re.sub(r"(: \[?)(-?[\d.e-]+)(\]?)$", r'\1"\2"\3', text, flags=re.MULTILINE),
        lambda text: text.replace("seed: 3", "seed: 3\n        seed: 3"),
        lambda text: text.replace("    env: Pendulum-v0\n", "") + "        env: Pendulum-v0\n",
    ],
    ids=["BOM and CRLF", "quoted numbers", "repeated line", "env inside config"],
)
def test_spelling_does_not_change_the_experiment(read_text, rewrite_text):
    expected, actual = read_text(OLD_SAC_EXPERIMENT), read_text(rewrite_text(OLD_SAC_EXPERIMENT))
    assert fingerprint_settings(actual.config) == fingerprint_settings(expected.config)
    assert actual.options == expected.options


def test_quoted_numbers_are_numbers_only_in_numeric_settings(read_text):
    config = read_text(make_text("evaluation_interval: '2', lambda: '0.9', env_config: {level: '007'}")).config
    assert (config.evaluation_interval, config.lambda_, config.env_config) == (2, 0.9, {"level": "007"})


def test_top_level_vf_share_layers_takes_precedence_over_the_model(read_text):
    config = read_text(make_text("vf_share_layers: true, model: {vf_share_layers: false, fcnet_hiddens: [4]}")).config
    assert (config.model["vf_share_layers"], config.model["fcnet_hiddens"]) == (True, [4])


def test_horizon_beyond_the_episode_limit_is_dropped(read_text):
    experiment = read_text(make_text("horizon: 500"))
    assert experiment.config.env_config == {}
    assert experiment.notes == ["Dropped settings that no longer have any effect: horizon."]


def test_disabled_vtrace_is_replaced_with_a_note(read_text):
    experiment = read_text(make_text("vtrace: false", run="APPO"))
    assert experiment.config.vtrace
    assert experiment.notes == ["Using V-trace, because RLlib no longer supports `vtrace: false`."]


def test_old_epsilon_schedule_is_translated(read_text):
    text = make_text("schedule_max_timesteps: 2000, exploration_fraction: .25, exploration_final_eps: .1", run="DQN")
    exploration = read_text(text).config.exploration_config
    assert (exploration["epsilon_timesteps"], exploration["final_epsilon"]) == (500, 0.1)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (make_text("observation_filter: MeanStdFilter"), "sets observation_filter"),
        (make_text("model: {fcnet_hiddens: [4]}"), "sets model"),
        (make_text("framework: tf"), "sets framework"),
        (make_text("replay_buffer_config: {type: MultiAgentReplayBuffer}", run="DQN"), "sets replay_buffer_config"),
        (make_text(env="FrozenLake-v1"), "needs RLlib's preprocessors"),
        (make_text(env="ray.rllib.examples.env.random_env.RandomEnv"), "is not valid on the Learner stack"),
        (make_text("_enable_new_api_stack: true, observation_filter: MeanStdFilter"), "experimental stack"),
        ("algorithm: PPO\nenv: CartPole-v1\nobservation_filter: MeanStdFilter", "sets observation_filter"),
        ("algorithm: PPO\nenv: CartPole-v1\nframework: tf2", "sets framework"),
    ],
)
def test_policy_stack_is_selected_with_a_note(read_text, text, reason):
    experiment = read_text(text)
    assert compat.get_stack_name(experiment.config) == compat.POLICY_STACK
    assert re.match(f"Using RLlib's Policy stack, because the file .*{reason}", experiment.notes[0])


@pytest.mark.skipif(not find_spec("ale_py"), reason="needs ale-py")
def test_atari_games_are_on_the_policy_stack_and_import_their_package(read_text):
    experiment = read_text(make_text(run="IMPALA", env="{grid_search: [ALE/Pong-v5, ALE/Qbert-v5]}"))
    assert compat.get_stack_name(experiment.config) == compat.POLICY_STACK
    assert experiment.param_space["env"] == {"grid_search": ["ale_py:ALE/Pong-v5", "ale_py:ALE/Qbert-v5"]}


@pytest.mark.parametrize(
    "text",
    [
        make_text("num_sgd_iter: 2"),
        make_text("enable_rl_module_and_learner: true, model: {fcnet_hiddens: [4]}"),
        SMALL_SAC.replace("model_config", "model"),
        SMALL_SAC + "observation_filter: NoFilter\n",
    ],
)
def test_learner_stack_is_kept_without_a_note(read_text, text):
    experiment = read_text(text)
    assert (compat.get_stack_name(experiment.config), experiment.notes) == (compat.LEARNER_STACK, [])


@pytest.mark.skipif(HAS_TENSORFLOW, reason="needs TensorFlow to be absent")
def test_absent_tensorflow_is_replaced_with_a_note(read_text):
    experiment = read_text(make_text("framework: tf"))
    assert experiment.config.framework_str == "torch"
    assert "install the extra [tf]" in experiment.notes[1]
    with pytest.raises(ConfigError, match="TensorFlow, which is not installed"):
        read_text("algorithm: PPO\nenv: CartPole-v1\nenable_rl_module_and_learner: false\nframework: tf")


def test_experiment_is_selected_by_name(read_text):
    text = make_text("lr: 0.1", name="fast") + make_text("lr: 0.001", name="slow")
    assert read_text(text, "slow").config.lr == 0.001
    with pytest.raises(ConfigError, match=r"several experiments\. Set --experiment to one of: fast, slow"):
        read_text(text)
    with pytest.raises(ConfigError, match="Did you mean 'slow'"):
        read_text(text, "slwo")
    with pytest.raises(ConfigError, match="Remove --experiment"):
        read_text(SMALL_SAC, "slow")


def test_merge_key_template_is_not_an_experiment(read_text):
    text = "defaults: &defaults {lr: 0.1}\n" + make_text("<<: *defaults")
    assert read_text(text).config.lr == 0.1


@pytest.mark.parametrize(
    "keys",
    [
        "checkpoint_freq: 5, keep_checkpoints_num: 2, checkpoint_score_attr: min-episode_len_mean",
        "checkpoint_config: {checkpoint_frequency: 5, num_to_keep: 2, checkpoint_score_attribute: episode_len_mean, "
        "checkpoint_score_order: min, checkpoint_at_end: true}",
    ],
)
def test_both_spellings_of_the_checkpoint_keys_are_read(read_text, keys):
    options = read_text(make_text(keys=keys)).options
    assert (options.checkpoint_frequency, options.num_to_keep) == (5, 2)
    assert (options.metric, options.mode) == ("episode_len_mean", "min")


def test_grid_over_aliases_gives_the_trials_of_the_current_settings(read_text):
    settings = "lambda: {grid_search: ['0.9', 1.0]}, model: {fcnet_hiddens: {grid_search: [[4], [8, 8]]}}, seed: 5"
    experiment = read_text(make_text(settings))
    trials = [trial["config"] for _, trial in generate_variants({"config": experiment.param_space})]
    actual = [(trial["lambda"], trial["model"]["fcnet_hiddens"], trial["seed"]) for trial in trials]
    assert sorted(actual) == [(0.9, [4], 5), (0.9, [8, 8], 5), (1.0, [4], 5), (1.0, [8, 8], 5)]


def test_grid_is_at_the_position_that_the_file_has(read_text):
    settings = "model: {fcnet_hiddens: {grid_search: [[4], [8]]}, post_fcnet_hiddens: [2, {grid_search: [4, 8]}]}"
    model = read_text(make_text(settings)).param_space["model"]
    assert model["fcnet_hiddens"] == {"grid_search": [[4], [8]]}
    assert model["post_fcnet_hiddens"] == [2, {"grid_search": [4, 8]}]


def test_override_of_the_only_grid_gives_a_single_run(read_text):
    experiment = read_text(make_text("lr: {grid_search: [0.1, 0.2]}"), lr=0.3)
    assert (experiment.is_search, experiment.config.lr) == (False, 0.3)


def test_removed_algorithm_is_replaced_with_an_override(read_text):
    with pytest.raises(ConfigError, match="--set algorithm=PPO"):
        read_text(make_text(run="A2C"))
    assert type(read_text(make_text(run="A2C"), algorithm="PPO").config).__name__ == "PPOConfig"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("trial: {env: CartPole-v1}", "the experiment 'trial' needs one line such as `run: SAC`"),
        ("algorithm: PPO\nenv: support.envs.TwoCartPoles", "write the environment as support.envs:TwoCartPoles"),
        (make_text("lamda: 0.9"), "Did you mean 'lambda'"),
        (make_text("model: {fcnet_hidden: [4]}"), "Did you mean 'fcnet_hiddens'"),
        (make_text(keys="checkpoint_frq: 1"), "Did you mean 'checkpoint_freq'"),
        (make_text(keys="checkpoint_freq: often"), "must be an integer of at least 0, but is 'often'"),
        (make_text(keys="stop: {timestep_total: 1}"), "Did you mean 'timesteps_total'"),
        (make_text(keys="stop: {timesteps_total: many}"), "timesteps_total needs a number, but has 'many'"),
        (make_text(keys="stop: 100"), "stop must be a mapping"),
        (make_text(keys="restore: old/checkpoint-1"), "rllib-restore upgrade"),
        (make_text("lr: {grid_search: 0.1}"), "lr must have the form"),
        (make_text("lr: {grid_search: [0.1, fast]}"), "lr must be a number, but is 'fast'"),
        (make_text("enable_rl_module_and_learner: true, observation_filter: MeanStdFilter"), "Or pass --set enable_"),
    ],
)
def test_invalid_experiment_error_names_cause(read_text, text, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        read_text(text)
