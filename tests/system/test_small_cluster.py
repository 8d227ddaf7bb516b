"""Checkpoints from a large cluster, restored on real small clusters."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
import ray
from ray.rllib.algorithms.bc import BCConfig
from support.processes import Batch, run_in_new_process
from support.scenarios import make_offline_config, make_ppo_config, make_sac_config
from support.training import build_algorithm, hash_weights, train_iterations

from rllib_restore_fix import ConfigError, from_checkpoint
from rllib_restore_fix.resources.cluster import get_available_resources
from rllib_restore_fix.resources.scaling import compute_scaled_settings


@pytest.fixture(scope="module")
def directory(cluster, tmp_path_factory):
    directory = tmp_path_factory.mktemp("large_cluster")
    for name, config in (
        ("ten_runners", make_sac_config().env_runners(num_env_runners=10)),
        ("offline", make_offline_config(BCConfig())),
    ):
        algorithm = build_algorithm(config)
        train_iterations(algorithm, 2)
        algorithm.save(directory / name)
        (directory / f"{name}.hash").write_text(hash_weights(algorithm))
        algorithm.stop()
    return directory


def train_and_describe(algorithm):
    weight_hash, report = hash_weights(algorithm), algorithm.restore_report
    (result,) = train_iterations(algorithm, 1)
    return {
        "weight_hash": weight_hash,
        "next_weight_hash": result["weights"],
        "iteration": result["iteration"],
        "report": report,
        "config": algorithm.config,
    }


def restore_ten_runners(directory):
    algorithm = from_checkpoint(directory / "ten_runners")
    outcome = train_and_describe(algorithm) | {"buffer": len(algorithm.local_replay_buffer)}
    # The first algorithm's env runner still reserves the only CPU.
    outcome["concurrent"] = train_and_describe(from_checkpoint(directory / "ten_runners"))
    algorithm.save(directory / "scaled_down")
    algorithm.stop()
    return outcome


def collect_config_errors(directory):
    messages = []
    for options in ({"fit": False}, {"overrides": {"num_workers": 4}}, {"overrides": {"num_gpus": 1}}):
        with pytest.raises(ConfigError) as error:
            from_checkpoint(directory / "ten_runners", **options)
        messages.append(str(error.value))
    return messages


def restore_offline(directory):
    return train_and_describe(from_checkpoint(directory / "offline"))


def run_cases_on_one_cpu(directory):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    ray.init(address="local", num_cpus=1, num_gpus=0, include_dashboard=False, object_store_memory=100 << 20)
    return Batch.run(
        lambda function: function(directory), [collect_config_errors, restore_ten_runners, restore_offline]
    )


@pytest.fixture(scope="module")
def single_cpu_results(directory):
    return run_in_new_process(run_cases_on_one_cpu, directory)


def test_ten_runners_are_scaled_down_to_one_cpu_by_default(directory, single_cpu_results):
    outcome = single_cpu_results[restore_ten_runners]
    assert (outcome["weight_hash"], outcome["iteration"], outcome["buffer"]) == (
        (directory / "ten_runners.hash").read_text(),
        3,
        90,
    )
    changes = {change.key: (change.old, change.new) for change in outcome["report"].changes}
    assert changes == {"num_env_runners": (10, 1), "num_envs_per_env_runner": (1, 10)}
    assert "num_env_runners: 10 → 1 (scaled down: the config needs 10 CPU" in str(outcome["report"])
    assert outcome["report"].devices == {"learners": ["cpu"], "env_runners": ["cpu", "cpu"]}


def test_cpus_reserved_by_other_actors_are_not_available(single_cpu_results):
    concurrent = single_cpu_results[restore_ten_runners]["concurrent"]
    assert (concurrent["config"].num_env_runners, concurrent["config"].num_envs_per_env_runner) == (0, 10)


def test_offline_algorithm_does_not_wait_for_data_pipeline_cpus(directory, single_cpu_results):
    restored = single_cpu_results[restore_offline]
    assert restored["iteration"] == 3
    assert restored["weight_hash"] == (directory / "offline.hash").read_text() != restored["next_weight_hash"]
    assert restored["config"].map_batches_kwargs == {"concurrency": 1, "num_cpus": 0}
    assert any(change.key.startswith("map_batches_kwargs") for change in restored["report"].changes)


def test_request_that_cannot_be_scaled_down_reports_required_and_available_resources(single_cpu_results):
    unscaled_error, override_error, gpu_error = single_cpu_results[collect_config_errors]
    assert "needs 10 CPU (10 env runners with 1 CPU), and the cluster has 1 CPU free" in unscaled_error
    assert "needs 4 CPU" in override_error
    assert "needs 1 GPU in this process, which sees 0" in gpu_error


def test_larger_cluster_scales_from_the_original_request(directory, single_cpu_results):
    assert single_cpu_results[restore_ten_runners]  # That case writes the scaled-down checkpoint.

    @ray.remote(num_cpus=10)
    class CpuReservation:
        pass

    reservation = CpuReservation.remote()
    ray.get(reservation.__ray_ready__.remote())
    restored = from_checkpoint(directory / "scaled_down")
    assert (restored.config.num_env_runners, restored.config.num_envs_per_env_runner) == (2, 5)
    assert restored._run_metadata.requested == {"num_env_runners": 10, "num_envs_per_env_runner": 1}
    restored.stop()
    ray.kill(reservation)


def scale_under_autoscaler(directory, autoscaler_version):
    """Ray's own fake provider starts each new node as a process on this machine."""
    head_node_id = "fffffffffffffffffffffffffffffffffffffffffffffffffff00000"
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    node_types = {
        "ray.head.default": {"resources": {"CPU": 1}, "node_config": {}, "max_workers": 0},
        "worker": {
            "resources": {"CPU": 3, "object_store_memory": 100 << 20},
            "node_config": {},
            "min_workers": 0,
            "max_workers": 1,
        },
    }
    provider = {
        "type": "external",
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
        "gcs_address": f"127.0.0.1:{port}",
        "use_node_id_as_ip": True,
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
    }
    if autoscaler_version == 2:
        provider |= {"launch_multiple": True, "head_node_id": head_node_id}
    config = {
        "cluster_name": "test",
        "provider": provider,
        "head_node_type": "ray.head.default",
        "available_node_types": node_types,
        "max_workers": 1,
        "upscaling_speed": 1.0,
        "idle_timeout_minutes": 10,
        "auth": {},
        "file_mounts": {},
    }
    for stage in (
        "initialization",
        "setup",
        "head_setup",
        "worker_setup",
        "head_start_ray",
        "worker_start_ray",
    ):
        config[f"{stage}_commands"] = []
    config["cluster_synced_files"] = []
    (directory / "cluster.yaml").write_text(json.dumps(config))
    variables = {
        "RAY_FAKE_CLUSTER": "1",
        "PYTHONUNBUFFERED": "1",
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "RAY_enable_autoscaler_v2": str(autoscaler_version - 1),
    }
    if autoscaler_version == 2:
        variables |= {"RAY_CLOUD_INSTANCE_ID": head_node_id, "RAY_OVERRIDE_NODE_ID_FOR_TESTING": head_node_id}
    options = f"--head --block --num-cpus=1 --port={port} --include-dashboard=false --object-store-memory={100 << 20}"
    command = [
        Path(sys.executable).parent / "ray",
        "start",
        *options.split(),
        f"--autoscaling-config={directory}/cluster.yaml",
    ]
    subprocess.run([command[0], "get-auth-token", "--generate"], capture_output=True, check=True)
    with subprocess.Popen(
        command, env=os.environ | variables, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as cluster:
        try:
            next(line for line in cluster.stdout if "--block" in line)
            ray.init(address=f"127.0.0.1:{port}")
            configs = [make_ppo_config().env_runners(num_env_runners=count) for count in (4, 6)]
            return [compute_scaled_settings(config, get_available_resources(config)) for config in configs]
        finally:
            ray.shutdown()
            for process in [*psutil.Process(cluster.pid).children(recursive=True), cluster]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(signal.SIGKILL)


@pytest.mark.parametrize("autoscaler_version", [1, 2])
def test_request_is_scaled_down_only_beyond_the_autoscaler_maximum(tmp_path, autoscaler_version):
    # A separate RAY_TMPDIR prevents other tests from discovering this cluster.
    ray_temp_directory = tempfile.mkdtemp(dir=os.environ["HOME"])
    scaled_settings = run_in_new_process(
        scale_under_autoscaler, tmp_path, autoscaler_version, RAY_TMPDIR=ray_temp_directory, timeout=200
    )
    assert scaled_settings == [{}, {"num_env_runners": 4}]
