"""Saves through fsspec, and saves during which logging or RLlib raises."""

import logging

import fsspec
import pytest
from ray.rllib.policy.torch_policy_v2 import TorchPolicyV2
from support import envs
from support.policy_scenarios import make_ppo_config, make_sac_config
from support.training import build_algorithm, hash_weights, train_and_save, train_iterations

from rllib_restore_fix import from_checkpoint
from rllib_restore_fix.state.core.workers import RUNNER, get_local_worker

pytestmark = [pytest.mark.any_ray, pytest.mark.usefixtures("cluster")]


@pytest.mark.parametrize("protocol", ["memory", "file"])
@pytest.mark.parametrize("is_url", [False, True], ids=["relative path", "URL"])
def test_a_second_save_through_fsspec_replaces_the_checkpoint(tmp_path, monkeypatch, protocol, is_url):
    monkeypatch.chdir(tmp_path)
    filesystem = fsspec.filesystem(protocol)
    path = f"{protocol}://{tmp_path}/checkpoint" if is_url else f"{tmp_path.name}/checkpoint"
    algorithm = build_algorithm(make_ppo_config())
    for _ in range(2):
        algorithm.train()
        algorithm.save_to_path(path, filesystem=filesystem)
    restored = from_checkpoint(path, filesystem, strict=True)
    assert (restored.iteration, hash_weights(restored)) == (2, hash_weights(algorithm))


class RaisingHandler(logging.Handler):
    record_count = 0

    def emit(self, record):
        self.record_count += 1
        raise OSError("the log stream is closed")


def test_a_log_handler_that_raises_fails_neither_a_save_nor_a_restore(tmp_path, monkeypatch):
    handler = RaisingHandler()
    monkeypatch.setattr(logging.getLogger("rllib_restore_fix"), "handlers", [handler])
    # Its infos cannot be pickled, so the save and the restore each log a warning.
    train_and_save(make_sac_config(env=envs.WalkWithHandles), tmp_path, 1)
    assert handler.record_count == 1
    assert from_checkpoint(tmp_path).iteration == 1
    assert handler.record_count == 2


def test_a_failed_get_state_preserves_the_unsynchronized_filter_statistics(monkeypatch):
    def raise_error(policy):
        raise OSError("injected")

    algorithm = build_algorithm(make_ppo_config(observation_filter="MeanStdFilter"))
    train_iterations(algorithm, 1)
    worker = get_local_worker(algorithm, RUNNER)
    worker.sample()
    sample_count = worker.filters["default_policy"].buffer.n
    assert sample_count > 0
    monkeypatch.setattr(TorchPolicyV2, "get_state", raise_error)
    with pytest.raises(OSError, match="injected"):
        worker.get_state()
    assert worker.filters["default_policy"].buffer.n == sample_count
