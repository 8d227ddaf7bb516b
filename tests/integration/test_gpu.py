"""GPU to CPU. The first tests simulate the GPU side and run anywhere; the last ones need a real GPU."""

import io
import pickle

import pytest
import torch
from ray.rllib.algorithms.callbacks import DefaultCallbacks
from support import policy_scenarios, scenarios
from support.background import hold_background_saves
from support.processes import run_in_new_process
from support.scenarios import make_ppo_config, make_sac_config
from support.training import build_algorithm, hash_weights, train_and_save, train_iterations

from rllib_restore_fix import CheckpointAttributes, from_checkpoint
from rllib_restore_fix.state.codec import pickling

pytestmark = pytest.mark.usefixtures("cluster")
WIDE = {"fcnet_hiddens": [300, 300]}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")


def pickle_with_cuda_tags(value):
    """Return the pickle that `value` would have if its tensors were on a GPU."""
    on_cpu = pickle.dumps(value)

    class CudaTagPickler(pickle.Pickler):
        def reducer_override(self, obj):
            if not isinstance(obj, torch.storage.TypedStorage):
                return NotImplemented
            load, (stored,) = obj.__reduce__()
            return load, (stored.replace(b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:0"),)

    stream = io.BytesIO()
    CudaTagPickler(stream).dump(value)
    assert stream.getvalue() != on_cpu
    return stream.getvalue()


@needs_no_gpu
def test_a_stock_gpu_checkpoint_with_cuda_tensors_in_its_metrics_opens_and_trains_on_a_cpu(tmp_path):
    original = make_ppo_config().build_algo()
    original.metrics.log_value("loss_on_gpu", torch.tensor(2.0))
    original.train()
    original.save(str(tmp_path))
    state, constructor = tmp_path / "algorithm_state.pkl", tmp_path / "class_and_ctor_args.pkl"
    state.write_bytes(pickle_with_cuda_tags(pickle.loads(state.read_bytes())))
    stored = pickle.loads(constructor.read_bytes())
    stored["ctor_args_and_kwargs"][0][0].update(num_gpus_per_learner=1, num_gpus_per_env_runner=0.25, num_env_runners=1)
    constructor.write_bytes(pickling.dumps(stored))
    with pytest.raises(RuntimeError, match="CUDA"):
        pickle.loads(state.read_bytes())

    restored = from_checkpoint(tmp_path)
    changes = {change.key: change.new for change in restored.restore_report.changes}
    assert changes == {"num_gpus_per_learner": 0, "num_gpus_per_env_runner": 0}
    assert restored.restore_report.devices["learners"] == ["cpu"]
    assert hash_weights(restored) == hash_weights(original)
    assert restored.train()["loss_on_gpu"] == 2.0
    restored.stop()


class TensorCallback(CheckpointAttributes, DefaultCallbacks):
    checkpoint_attributes = ("tensor",)

    def on_train_result(self, *, algorithm, **kwargs):
        self.tensor = torch.ones(2, device="cuda" if torch.cuda.is_available() else "cpu")
        algorithm.metrics.log_value("on_device", self.tensor[0])


def resume_and_train(directory, overrides=None):
    algorithm = from_checkpoint(directory, overrides=overrides)
    restored_state = algorithm.restore_report, hash_weights(algorithm), algorithm.callbacks[0].tensor.device.type
    return *restored_state, train_iterations(algorithm, 2)


def resume_without_gpu(directory):
    for file in directory.rglob("*.pkl"):
        pickle.loads(file.read_bytes())  # Fails on any CUDA tensor.
    return resume_and_train(directory)


@needs_gpu
@pytest.mark.parametrize("config", [make_sac_config, make_ppo_config])
def test_a_gpu_run_resumes_exactly_on_a_gpu_and_opens_on_a_cpu(cluster, tmp_path, config):
    original = build_algorithm(config().learners(num_gpus_per_learner=1).callbacks(TensorCallback))
    train_iterations(original, 3)
    original.save(tmp_path)
    digest_at_save, expected = hash_weights(original), train_iterations(original, 2)

    report, _, device, iterations = run_in_new_process(resume_and_train, tmp_path, address=cluster)
    assert (report.exact, report.devices["learners"], device, iterations) == (
        True,
        ["cuda:0"],
        "cuda",
        expected,
    )
    report, digest, device, _ = run_in_new_process(
        resume_without_gpu, tmp_path, address=cluster, CUDA_VISIBLE_DEVICES=""
    )
    assert (report.devices["learners"], digest, device) == (["cpu"], digest_at_save, "cpu")


GPU_CONFIGS = {
    "learner_ppo": lambda: make_ppo_config().learners(num_gpus_per_learner=1).rl_module(model_config=WIDE),
    "learner_impala": lambda: scenarios.LOCAL["impala"]().learners(num_gpus_per_learner=1),
    "learner_appo": lambda: scenarios.UNREPEATABLE["appo"]().learners(num_gpus_per_learner=1),
    "policy_ppo": lambda: policy_scenarios.make_ppo_config(num_gpus=1, model=WIDE),
    "policy_impala": lambda: policy_scenarios.SCENARIOS["impala"]().resources(num_gpus=1),
    "policy_appo": lambda: policy_scenarios.SCENARIOS["appo"]().resources(num_gpus=1),
}


def restore_and_train(directory):
    algorithm = from_checkpoint(directory)
    restored = algorithm.restore_report.devices["learners"], hash_weights(algorithm)
    iterations = train_iterations(algorithm, 1)
    algorithm.stop()
    return *restored, iterations


@needs_gpu
@pytest.mark.parametrize("name", GPU_CONFIGS)
def test_a_background_save_on_a_gpu_has_the_state_at_the_call(cluster, tmp_path, name):
    original = build_algorithm(GPU_CONFIGS[name]())
    train_iterations(original, 2)
    with hold_background_saves():
        original.save_async(tmp_path)
        digest_at_save, expected = hash_weights(original), train_iterations(original, 1)
    original.stop()
    devices, digest, iterations = run_in_new_process(restore_and_train, tmp_path, address=cluster)
    assert (devices, digest) == (["cuda:0"], digest_at_save)
    if name.endswith("_ppo"):
        assert iterations == expected


def resume_policies(directory):
    algorithm = from_checkpoint(directory)
    (target,) = algorithm.get_policy().target_models.values()
    return algorithm.restore_report, sum_weights(target), train_iterations(algorithm, 2)


def sum_weights(network):
    return sum(tensor.cpu().double().sum().item() for tensor in network.state_dict().values())


@needs_gpu
@pytest.mark.parametrize("config", [policy_scenarios.make_sac_config, policy_scenarios.make_dqn_config])
def test_a_target_network_is_saved_from_its_gpu_tower_and_opens_on_a_cpu(cluster, tmp_path, config):
    original = train_and_save(config(num_gpus=1), tmp_path)
    (tower,) = original.get_policy().target_models.values()
    target = sum_weights(tower)
    assert target != sum_weights(original.get_policy().target_model)
    report, *resumed = run_in_new_process(resume_policies, tmp_path, address=cluster)
    assert (report.exact, report.devices["learners"], resumed) == (
        True,
        ["cuda:0"],
        [target, train_iterations(original, 2)],
    )
    report, on_cpu, _ = run_in_new_process(resume_policies, tmp_path, address=cluster, CUDA_VISIBLE_DEVICES="")
    assert (report.devices["learners"], on_cpu) == (["cpu"], target)


@needs_gpu
def test_two_trainers_from_a_cpu_checkpoint_share_one_gpu(tmp_path):
    original = build_algorithm(make_ppo_config())
    train_iterations(original, 1)
    original.save(tmp_path)
    overrides = {"num_learners": 1, "num_gpus": 0.4, "num_env_runners": 1, "num_gpus_per_env_runner": 0.1}
    trainers = [from_checkpoint(tmp_path, overrides=overrides) for _ in range(2)]
    for trainer in trainers:
        assert trainer.restore_report.devices == {"learners": ["cuda:0"], "env_runners": ["cuda:0", "cpu"]}
        assert hash_weights(trainer) == hash_weights(original)
        train_iterations(trainer, 1)
    trainers[0].save(tmp_path)
    expected = train_iterations(trainers[0], 1)
    trainers[1].restore(tmp_path)
    assert train_iterations(trainers[1], 1) == expected
    for trainer in trainers:
        trainer.stop()
