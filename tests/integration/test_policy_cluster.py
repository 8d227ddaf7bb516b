"""The Policy stack under Tune, on the command line, and on a smaller cluster."""

import json
import signal

import numpy as np
import pytest
import ray
from ray import tune
from ray.tune.schedulers import PopulationBasedTraining
from support import envs
from support.commands import run_cli
from support.policy_scenarios import make_ppo_config, make_sac_config
from support.processes import run_in_new_process
from support.training import hash_weights, train_and_save
from support.tuning import (
    SignalAfter,
    add_tracing,
    assert_logs_have_each_iteration_once,
    compute_reference_hashes,
    list_trial_directories,
    make_run_config,
    read_column,
)

from rllib_restore_fix import FullStateCallback, Tuner, from_checkpoint
from rllib_restore_fix.compat.config_view import ConfigView
from rllib_restore_fix.state.core.workers import RUNNER, call_on_workers

pytestmark = [pytest.mark.any_ray, pytest.mark.usefixtures("cluster")]
OLD_YAML = """\
run: SAC
env: Pendulum-v1
enable_rl_module_and_learner: false
framework: torch
seed: 3
num_workers: 0
num_gpus: 1
min_time_s_per_iteration: 0
timesteps_per_iteration: 24
train_batch_size: 8
learning_starts: 20
optimization: {actor_learning_rate: 3e-4}
replay_buffer_config: {type: MultiAgentPrioritizedReplayBuffer, capacity: 1e3}
prioritized_replay_alpha: 0.5
q_model_config: {fcnet_hiddens: [16]}
policy_model_config: {fcnet_hiddens: [16]}
"""


def get_filter_counts(algorithm):
    counts = call_on_workers(
        algorithm, RUNNER, lambda worker, worker_id: worker.filters["default_policy"].running_stats.n
    )
    return list(counts.values())


def run_until_killed(directory):
    options = make_run_config(directory, 5, keep=1, callbacks=[SignalAfter(3, directory.parent / "killed")])
    Tuner("SAC", param_space=add_tracing(make_sac_config()), run_config=options).fit()


def open_on_one_cpu(directory):
    ray.init(address="local", num_cpus=1, include_dashboard=False, object_store_memory=100 << 20)
    errors = Tuner.restore(directory / "run", "SAC").fit().errors
    algorithm = from_checkpoint(directory / "two runners")
    before, digest = get_filter_counts(algorithm), hash_weights(algorithm)
    algorithm.train()
    config = ConfigView(algorithm.config)
    layout = config.num_env_runners, config.num_envs_per_env_runner
    return errors, layout, digest, before, get_filter_counts(algorithm), algorithm.restore_report


@pytest.fixture(scope="module")
def single_cpu_results(cluster, tmp_path_factory):
    directory = tmp_path_factory.mktemp("single_cpu")
    run_in_new_process(run_until_killed, directory / "run", address=cluster, expected_exit_code=-signal.SIGKILL)
    config = make_ppo_config(num_env_runners=2, observation_filter="MeanStdFilter", rollout_fragment_length=30)
    original = train_and_save(config, directory / "two runners", 2)
    saved_state = hash_weights(original), get_filter_counts(original)
    original.stop()
    return directory, saved_state, run_in_new_process(open_on_one_cpu, directory)


def test_a_killed_experiment_is_bit_identical(single_cpu_results):
    (trial,) = list_trial_directories(single_cpu_results[0] / "run")
    assert single_cpu_results[2][0] == []
    assert read_column(trial, "weights") == compute_reference_hashes(make_sac_config(), 5)
    assert_logs_have_each_iteration_once(trial, 5)


def test_fewer_runners_keep_the_weights_and_a_filter_that_keeps_synchronizing(single_cpu_results):
    (digest, counts), (_, layout, restored_digest, before, after, report) = single_cpu_results[1:]
    assert (layout, restored_digest) == ((1, 2), digest)
    assert before == [counts[0]] * 2
    assert after[0] == after[1] >= before[0] + 60
    assert report.devices == {"learners": ["cpu"], "env_runners": ["cpu", "cpu"]}
    assert "num_env_runners" in {change.key for change in report.changes}


def test_the_callback_alone_saves_on_sigterm_and_plain_tune_resumes_exactly(tmp_path):
    callbacks = [SignalAfter(2, tmp_path / "sent", signal.SIGTERM), FullStateCallback()]
    options = make_run_config(tmp_path / "run", 4, every=10, callbacks=callbacks)
    with pytest.raises(SystemExit):
        tune.Tuner("SAC", param_space=add_tracing(make_sac_config()), run_config=options).fit()
    (result,) = tune.Tuner.restore(str(tmp_path / "run"), "SAC").fit()
    assert result.metrics["iterations_since_restore"] == 2
    assert result.metrics["weights"] == compute_reference_hashes(make_sac_config(), 4)[-1]


@pytest.mark.slow
def test_pbt_clones_the_buffer_and_applies_its_mutation_and_a_finished_run_extends(tmp_path):
    mutations = {"optimization": {"actor_learning_rate": lambda: 1.0}}
    scheduler = PopulationBasedTraining(
        "training_iteration", "score", "max", 2, hyperparam_mutations=mutations, resample_probability=0, synch=True
    )
    space = add_tracing(make_sac_config(env=envs.Walk, env_config={"bonus": tune.grid_search([0.0, 1.0])}))
    tune_config = tune.TuneConfig(scheduler=scheduler, reuse_actors=True)
    Tuner("SAC", param_space=space, tune_config=tune_config, run_config=make_run_config(tmp_path / "run", 3)).fit()
    Tuner.restore(tmp_path / "run", "SAC", stop={"training_iteration": 4}, overrides={"tau": 0.5}).fit()
    exploiting_trial, exploited_trial = list_trial_directories(tmp_path / "run")
    assert read_column(exploiting_trial, "buffer") == read_column(exploited_trial, "buffer") == [24, 48, 72, 96]
    assert np.round(np.array(read_column(exploiting_trial, "live_lr")) / 3e-4, 3).tolist() in (
        [1, 1, 0.8, 0.8],
        [1, 1, 1.2, 1.2],
    )
    assert read_column(exploiting_trial, "config")[-1]["tau"] == 0.5


def test_the_command_line_runs_and_resumes_an_old_config_without_its_gpu(tmp_path):
    (tmp_path / "sac.yaml").write_text(OLD_YAML)
    assert "num_gpus: 1 → 0" in run_cli(
        "run", tmp_path / "sac.yaml", "--dir", tmp_path / "uninterrupted", "--iterations", 3
    )
    for iterations in (2, 3):
        run_cli("run", tmp_path / "sac.yaml", "--dir", tmp_path / "resumed", "--iterations", iterations)
    assert hash_weights(from_checkpoint(tmp_path / "resumed")) == hash_weights(
        from_checkpoint(tmp_path / "uninterrupted")
    )
    assert json.loads(run_cli("inspect", tmp_path / "resumed", "--json"))["replay_steps"] == {"local_replay_buffer": 72}
    assert run_cli("verify", tmp_path / "resumed").startswith("valid")
