"""`from_checkpoint` on checkpoints that real installs of other Ray versions wrote."""

import shutil

import numpy as np
import pytest
import ray
from support import old_user_code
from support.old_checkpoints import CHECKPOINTS, ImageEnv, assert_matches_recorded_outputs, load_expected
from support.processes import run_in_new_process
from support.training import hash_weights, train_iterations

from rllib_restore_fix import ConfigError, RestorablePPO, RestoreError, from_checkpoint, read_weights

pytestmark = pytest.mark.usefixtures("cluster")

DEFAULT_TIER = ("ray-1.13/ppo_tf_filter/", "ray-2.9/sac_full_state/", "ray-2.9/ppo_torch_conv/", "ray-2.40/ppo_filter/")
TEN_WORKERS = "ray-2.3/ppo_tf_ten_workers/checkpoint_000002"


def assert_trains_next_iteration(algorithm):
    weights = hash_weights(algorithm)
    (iteration,) = train_iterations(algorithm, 1)
    assert (iteration["iteration"], iteration["weights"] != weights) == (3, True)
    return iteration


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name.startswith(DEFAULT_TIER) else pytest.mark.slow) for name in CHECKPOINTS],
)
def test_opens_directly_with_the_recorded_outputs_and_trains(fixtures, name, tmp_path):
    if "a2c" in name:
        algorithm = RestorablePPO.from_checkpoint(fixtures / name, overrides={"env": "CartPole-v1"})
    else:
        algorithm = from_checkpoint(fixtures / name, overrides={"env": ImageEnv} if "conv" in name else None)
    algorithm.save(tmp_path)
    assert_matches_recorded_outputs(fixtures, name, tmp_path)
    assert_trains_next_iteration(algorithm)


def test_asks_for_code_that_cannot_be_carried(fixtures):
    with pytest.raises(RestoreError, match=r"the setting 'env' cannot be loaded.*overrides=\{'env'"):
        from_checkpoint(fixtures / "ray-2.9/ppo_torch_conv/checkpoint")
    with pytest.raises(RestoreError, match=r"the setting 'policy_mapping_fn' cannot be loaded"):
        from_checkpoint(fixtures / "ray-2.60/stock_lambda/checkpoint")
    with pytest.raises(ConfigError, match=r"written by A2C.*use RestorablePPO"):
        from_checkpoint(fixtures / "ray-1.13/a2c/checkpoint_000002")


def test_a_subclass_whose_module_imports_a_removed_rllib_name_is_not_replaced(fixtures, tmp_path, monkeypatch):
    checkpoint = shutil.copytree(fixtures / "ray-2.60/stock_lambda/checkpoint", tmp_path / "checkpoint")
    file = checkpoint / "class_and_ctor_args.pkl"
    # Both names have the same length, so the pickle stays valid.
    file.write_bytes(file.read_bytes().replace(b"ray.rllib.algorithms.ppo.ppo", b"module_with_old_rllib_import", 1))
    (tmp_path / "module_with_old_rllib_import.py").write_text("import ray.rllib.agents\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RestoreError, match=r"module_with_old_rllib_import.PPO cannot be imported.*Make it importable"):
        from_checkpoint(checkpoint, policy_mapping_fn=old_user_code.map_agent_to_module)


def test_an_export_names_the_alternatives(fixtures):
    with pytest.raises(RestoreError, match=r"has no config.*rllib-restore upgrade"):
        from_checkpoint(fixtures / "ray-1.13/a2c/exported_model")


def test_the_previous_minors_full_state_keeps_its_code_episodes_and_metrics(fixtures):
    name = "ray-2.60/full_state/checkpoint"
    algorithm, expected = from_checkpoint(fixtures / name, strict=True), load_expected(fixtures, name)
    assert algorithm.restore_report.exact, algorithm.restore_report
    (callback,) = algorithm.env_runner._callbacks
    assert (type(callback), callback.step_count) == (old_user_code.StepCounter, expected["step_count"])
    assert [episode.env_t for episode in algorithm.env_runner._ongoing_episodes] == [expected["episode_step"]]
    assert algorithm.train()["env_runners"]["episode_return_mean"] == pytest.approx(expected["next_return"])


def test_the_previous_minors_stock_checkpoint_keeps_its_code_and_metrics(fixtures):
    name = "ray-2.60/stock_lambda/checkpoint"
    algorithm = from_checkpoint(fixtures / name, policy_mapping_fn=old_user_code.map_agent_to_module)
    assert algorithm.config.callbacks_class is old_user_code.StepCounter
    assert {"weights", "optimizers", "counters", "metrics"} <= set(algorithm.restore_report.restored)
    assert algorithm.metrics.peek(("env_runners", "num_episodes_lifetime")) > 0
    assert assert_trains_next_iteration(algorithm)["train/num_env_steps_sampled_lifetime"] in ("120", "120.0")


def test_a_stock_replay_buffer_of_another_ray_is_restored(fixtures):
    algorithm = from_checkpoint(fixtures / "ray-2.7/dqn_stored_buffer/checkpoint")
    assert "replay_buffer" in algorithm.restore_report.restored
    assert len(algorithm.local_replay_buffer) == 40
    assert_trains_next_iteration(algorithm)
    assert len(algorithm.local_replay_buffer) == 60


def test_a_stock_replay_buffer_with_other_columns_is_refilled(fixtures):
    algorithm = from_checkpoint(fixtures / "ray-2.3/dqn_stored_buffer/checkpoint_000002")
    assert "it is refilled" in algorithm.restore_report.lost["replay_buffer"]
    assert_trains_next_iteration(algorithm)


def test_the_experimental_learner_stack_continues_on_the_current_one(fixtures):
    checkpoint = fixtures / "ray-2.7/ppo_default_stack/checkpoint"
    algorithm = from_checkpoint(checkpoint)
    saved, restored = read_weights(checkpoint)["default_policy"], algorithm.get_module().get_state()
    np.testing.assert_equal(restored["pi.net.mlp.0.weight"], saved["pi.net.mlp.0.weight"])
    assert_trains_next_iteration(algorithm)


def test_metrics_of_another_schema_are_dropped_except_for_the_step_count(fixtures):
    algorithm = from_checkpoint(fixtures / "format-1-ray2.48-python3.11/learner_stack/checkpoint")
    assert "all but the step count are reset" in algorithm.restore_report.lost["metrics"]
    assert "replay_buffer" in algorithm.restore_report.restored
    assert float(assert_trains_next_iteration(algorithm)["train/num_env_steps_sampled_lifetime"]) == 36


def resume_on_one_cpu(fixtures, output_directory):
    ray.init(num_cpus=1, include_dashboard=False, object_store_memory=100 << 20)
    algorithm = from_checkpoint(fixtures / TEN_WORKERS)
    algorithm.save(output_directory)
    assert_trains_next_iteration(algorithm)
    return algorithm.config.num_env_runners, algorithm._counters["num_env_steps_sampled"]


@pytest.mark.slow
def test_a_tensorflow_checkpoint_of_ten_workers_opens_and_trains_on_one_cpu(fixtures, tmp_path):
    assert run_in_new_process(resume_on_one_cpu, fixtures, tmp_path) == (1, 120)
    assert_matches_recorded_outputs(fixtures, TEN_WORKERS, tmp_path)
