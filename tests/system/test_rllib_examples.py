"""Every script in the installed `ray.rllib.examples` resumes exactly in a new process, or has a tested reason not to.

To count the scripts that stock RLlib resumes exactly, with the same configs:

    MEASURE_STOCK_RLLIB=1 scripts/test tests/system/test_rllib_examples.py -k stock_checkpoint -rx

That count is the number of passed tests. The others are reported as xfailed, each with its reason.
"""

import os
import re
from importlib.util import find_spec

import pytest
from support.installed import IS_NEWEST_RAY
from support.processes import run_in_new_process
from support.rllib_examples import (
    EXAMPLES_DIRECTORY,
    ITERATIONS_AFTER_SAVE,
    Example,
    get_script_file,
    list_scripts,
    run_from_checkpoint,
    run_from_seed,
    run_from_stock_checkpoint,
)

pytestmark = pytest.mark.skipif(not IS_NEWEST_RAY, reason="Each Ray version has different examples.")

TWO_AGENTS = ("--num-agents=2",)
OLD_API_STACK = {"enable_rl_module_and_learner": False, "enable_env_runner_and_connector_v2": False}

EXACT = [
    Example("_old_api_stack/centralized_critic"),
    # The script leaves its ModelV2 on the new API stack, which RLlib rejects.
    Example("_old_api_stack/parametric_actions_cartpole", settings=OLD_API_STACK),
    Example("algorithms/vpg_custom_algorithm", settings={"num_episodes_per_train_batch": 2}),
    Example("connectors/flatten_observations_dict_space"),
    Example("connectors/frame_stacking"),
    Example("connectors/mean_std_filtering"),
    Example("connectors/multi_agent_observation_preprocessor"),
    Example("connectors/prev_actions_prev_rewards"),
    Example("connectors/single_agent_observation_preprocessor"),
    Example("envs/agents_act_in_sequence"),
    Example("envs/agents_act_simultaneously"),
    Example("envs/async_gym_env_vectorization"),
    Example("envs/custom_env_render_method"),
    Example("envs/env_rendering_and_recording"),
    Example("envs/env_w_protobuf_observations"),
    Example("learners/ppo_with_custom_loss_fn"),
    Example("learners/ppo_with_torch_lr_schedulers"),
    Example("learners/separate_vf_lr_and_optimizer"),
    Example("multi_agent/custom_heuristic_policy"),
    Example("multi_agent/different_spaces_for_agents"),
    Example("multi_agent/multi_agent_cartpole", TWO_AGENTS),
    Example("multi_agent/multi_agent_pendulum", TWO_AGENTS),
    Example("multi_agent/rock_paper_scissors_heuristic_vs_learned"),
    Example("multi_agent/rock_paper_scissors_learned_vs_learned"),
    Example("multi_agent/shared_encoder_cartpole", settings={"num_episodes_per_train_batch": 2}),
    Example("multi_agent/two_step_game_with_grouped_agents", TWO_AGENTS),
    Example("offline_rl/cartpole_recording"),
    Example("ray_tune/custom_experiment"),
    Example("ray_tune/custom_logger"),
    Example("ray_tune/custom_progress_reporter"),
    Example("rl_modules/action_masking_rl_module"),
    Example("rl_modules/custom_cnn_rl_module"),
    Example("rl_modules/custom_lstm_rl_module"),
    Example("rl_modules/migrate_modelv2_to_new_api_stack_by_config"),
    Example("rl_modules/migrate_modelv2_to_new_api_stack_by_policy_checkpoint"),
    Example("rl_modules/pretraining_single_agent_training_multi_agent", TWO_AGENTS),
]
# With a local learner and one update for each batch, APPO repeats from a seed unless its learner thread is delayed.
TIMING_DEPENDENT = [Example("ray_tune/appo_hyperparameter_tune", settings={"rollout_fragment_length": 10})]
# All their state is restored, but two uninterrupted runs from one seed already differ.
NOT_REPEATABLE = [
    # Each `reset` calls `random.seed(None)`.
    Example("envs/custom_gym_env", ("--corridor-length=3",)),
]
# With a pattern for the loss that the restore reports.
REPORTED_LOSSES = [
    (
        Example("algorithms/appo_custom_algorithm_w_shared_data_actor", settings={"rollout_fragment_length": 10}),
        r"shared_data_actor \(ActorHandle\) cannot be saved",
    ),
]
RUNNABLE = [*EXACT, *TIMING_DEPENDENT, *NOT_REPEATABLE, *(example for example, _ in REPORTED_LOSSES)]
# Stock RLlib raises these errors for the script's config, on either API stack.
INVALID_CONFIGS = [
    (Example("_old_api_stack/replay_buffer_api"), "no attribute 'as_multi_agent'"),
    (Example("_old_api_stack/replay_buffer_api", settings=OLD_API_STACK), "argument of type 'ABCMeta'"),
]

# The following scripts are never executed.
MISSING_MODULES = {
    "multi_agent/pettingzoo_independent_learning": "pettingzoo.sisl.waterworld_v4",
    "multi_agent/pettingzoo_parameter_sharing": "pettingzoo.sisl.waterworld_v4",
    "multi_agent/self_play_league_based_with_open_spiel": "open_spiel",
    "multi_agent/self_play_with_open_spiel": "open_spiel",
}
# Relative to `ray/rllib`. Ray's wheel omits them.
MISSING_DATASETS = {
    "offline_rl/pretrain_bc_single_agent_evaluate_as_multi_agent": "offline/tests/data/cartpole/large.json",
    "offline_rl/train_w_bc_finetune_w_ppo": "offline/tests/data/cartpole/cartpole-v1_large",
}
# The reason, and the source text that shows it.
EXCLUDED = {
    "_old_api_stack/parametric_actions_cartpole_embeddings_learnt_by_model": ("needs TensorFlow", '["tf", "tf2"]'),
    "envs/env_connecting_to_rllib_w_tcp_client": ("opens a server", "EnvRunnerServerForExternalInference"),
    "multi_agent/self_play_footsies": ("downloads a game", "binary_to_download"),
    "offline_rl/offline_rl_with_image_data": ("reads from S3", "s3://"),
    "ray_serve/ray_serve_with_rllib": ("opens a server", "serve_proc = subprocess.Popen"),
}
WITHOUT_ALGORITHM = [
    "_old_api_stack/attention_net_supervised",
    "algorithms/maml_lr_supervised_learning",
    "envs/classes/cartpole_with_protobuf_observation_space",
    "envs/classes/multi_agent/bandit_envs_recommender_system",
]


def get_case_id(value):
    return value.script if isinstance(value, Example) else "pattern"


def resume_example(example, directory, address):
    """Return the original run's iterations after the save, the resumed run's, and the restore report."""
    original = run_in_new_process(run_from_seed, example, directory, address=address)
    assert len({iteration["weights"] for iteration in original}) == ITERATIONS_AFTER_SAVE, "the example does not learn"
    return original, *run_in_new_process(run_from_checkpoint, example, directory, address=address)


def test_each_installed_script_is_listed_once():
    listed = [example.script for example in RUNNABLE]
    listed += {example.script for example, _ in INVALID_CONFIGS}
    listed += [*MISSING_MODULES, *MISSING_DATASETS, *EXCLUDED, *WITHOUT_ALGORITHM]
    assert sorted(listed) == sorted(list_scripts())


@pytest.mark.parametrize("example", EXACT, ids=get_case_id)
def test_example_resumes_bit_exactly(example, cluster, tmp_path):
    original, resumed, report = resume_example(example, tmp_path, cluster)
    assert report.exact, str(report)
    assert resumed == original


@pytest.mark.parametrize("example", TIMING_DEPENDENT, ids=get_case_id)
def test_timing_dependent_example_resumes_bit_exactly_in_one_of_three_attempts(example, cluster, tmp_path):
    attempts = (resume_example(example, tmp_path / str(index), cluster) for index in range(3))
    assert any(report.exact and resumed == original for original, resumed, report in attempts)


@pytest.mark.parametrize("example", NOT_REPEATABLE, ids=get_case_id)
def test_example_is_restored_completely_but_does_not_repeat_from_a_seed(example, cluster, tmp_path):
    report = resume_example(example, tmp_path, cluster)[2]
    assert report.exact, str(report)
    runs = (run_in_new_process(run_from_seed, example, None, True, address=cluster) for _ in range(6))
    first_run = next(runs)
    assert any(run != first_run for run in runs)


@pytest.mark.parametrize(("example", "pattern"), REPORTED_LOSSES, ids=get_case_id)
def test_example_reports_its_loss(example, pattern, cluster, tmp_path):
    report = resume_example(example, tmp_path, cluster)[2]
    assert list(report.lost) == ["user_state"], str(report)
    assert re.search(pattern, report.lost["user_state"]), str(report)


@pytest.mark.parametrize(("example", "pattern"), INVALID_CONFIGS, ids=get_case_id)
def test_stock_rllib_cannot_train_the_config(example, pattern, cluster):
    with pytest.raises(AssertionError, match=pattern):
        run_in_new_process(run_from_seed, example, None, True, address=cluster)


@pytest.mark.parametrize(("script", "module_name"), MISSING_MODULES.items())
def test_script_imports_a_module_that_is_not_installed(script, module_name):
    assert module_name.rpartition(".")[2] in get_script_file(script).read_text()
    assert find_spec(module_name) is None


@pytest.mark.parametrize(("script", "dataset"), MISSING_DATASETS.items())
def test_script_reads_a_dataset_that_is_not_installed(script, dataset):
    assert dataset in get_script_file(script).read_text()
    assert not (EXAMPLES_DIRECTORY.parent / dataset).exists()


@pytest.mark.parametrize("script", EXCLUDED)
def test_source_shows_the_reason_for_exclusion(script):
    reason, source_text = EXCLUDED[script]
    assert source_text in get_script_file(script).read_text(), f"{script} is excluded because it {reason}"


@pytest.mark.parametrize("script", WITHOUT_ALGORITHM)
def test_script_builds_no_algorithm(script):
    assert not re.search(r"run_rllib_example|Tuner|config\.build", get_script_file(script).read_text())


@pytest.mark.skipif(not os.environ.get("MEASURE_STOCK_RLLIB"), reason="A measurement for the docs.")
@pytest.mark.parametrize("example", RUNNABLE, ids=get_case_id)
def test_stock_checkpoint_resumes_bit_exactly(example, cluster, tmp_path):
    original = run_in_new_process(run_from_seed, example, tmp_path, True, address=cluster)
    try:
        resumed = run_in_new_process(run_from_stock_checkpoint, example, tmp_path, address=cluster)
    except AssertionError as failure:
        pytest.xfail(f"The restore or the training after it failed: {str(failure).splitlines()[-1]}")
    if [each["weights"] for each in resumed] != [each["weights"] for each in original]:
        pytest.xfail("The weights differ.")
    if resumed != original:
        pytest.xfail("Only the metrics differ.")
