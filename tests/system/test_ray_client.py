"""Entry points that cannot work through Ray Client say so."""

import socket
import subprocess
import sys
import time

import pytest
import ray
from support.processes import Batch, run_in_new_process
from support.scenarios import make_ppo_config
from support.training import build_algorithm

from rllib_restore_fix import RestoreError, Tuner, from_checkpoint

pytestmark = pytest.mark.searchers  # That environment has grpcio.


@pytest.fixture(scope="module")
def client_address(cluster):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = [f"--address={cluster}", "--host=127.0.0.1", f"--port={port}", "--mode=legacy"]
    with subprocess.Popen([sys.executable, "-m", "ray.util.client.server", *options]) as server:
        try:
            wait_for_port(port)
            yield f"ray://127.0.0.1:{port}"
        finally:
            server.kill()


def wait_for_port(port):
    deadline = time.monotonic() + 60
    while True:
        with socket.socket() as probe:
            if not probe.connect_ex(("127.0.0.1", port)):
                return
        assert time.monotonic() < deadline, f"Timed out waiting for port {port}"
        time.sleep(0.1)


def call_entry_points(checkpoint):
    """`RAY_ADDRESS` is the client's address."""

    def read_error(case):
        if case == "connected":
            ray.init()
            assert ray.util.client.ray.is_connected()
        with pytest.raises(RestoreError) as error:
            Tuner("PPO") if case == "tuner" else from_checkpoint(checkpoint)
        return str(error.value)

    return Batch.run(read_error, ["not_yet_connected", "connected", "tuner"])


@pytest.fixture(scope="module")
def error_messages(client_address, tmp_path_factory):
    checkpoint = tmp_path_factory.mktemp("client") / "checkpoint"
    algorithm = build_algorithm(make_ppo_config())
    algorithm.save(checkpoint)
    algorithm.stop()
    return run_in_new_process(call_entry_points, checkpoint, address=client_address, timeout=120)


@pytest.mark.parametrize("case", ["not_yet_connected", "connected", "tuner"])
def test_error_names_ray_client_and_the_alternative(error_messages, case):
    assert "through Ray Client" in error_messages[case]
    assert "Submit the script" in error_messages[case]
