"""Runs a test module's function in a new Python process."""

import functools
import importlib.util
import json
import os
import pickle
import select
import shlex
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path


def build_command(function, arguments, exchange_file):
    exchange_file.write_bytes(pickle.dumps((function, arguments)))
    return [sys.executable, "-m", __name__, str(exchange_file)]


def build_environment(address=None, **variables):
    """A variable that is None is unset."""
    return {name: value for name, value in (os.environ | {"RAY_ADDRESS": address} | variables).items() if value}


def get_tensorflow_variables():
    """Return the environment variables that enable TensorFlow. Other processes save seconds by not importing it."""
    legacy_keras = "1" if importlib.util.find_spec("tf_keras") else None
    return {"RLLIB_TEST_NO_TF_IMPORT": None, "TF_USE_LEGACY_KERAS": legacy_keras, "TF_CPP_MIN_LOG_LEVEL": "2"}


@functools.cache
def start_fork_server(interpreter_variables):
    """`interpreter_variables` is only the cache key: a child cannot change settings such as PYTHONHASHSEED."""
    command = [sys.executable, "-m", "support.fork_server"]
    return subprocess.Popen(
        command,
        env=build_environment(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        bufsize=0,
    )


def run_forked(exchange_file, log_file, environment, timeout):
    server = start_fork_server((environment.get("PYTHONHASHSEED"), environment.get("PYTHONPATH")))
    request = {
        "exchange_file": str(exchange_file),
        "log_file": str(log_file),
        "working_directory": os.getcwd(),
        "environment": environment,
    }
    server.stdin.write(json.dumps(request).encode() + b"\n")
    reply = server.stdout.readline()
    assert reply, f"The fork server exited with code {server.wait()}. Run {shlex.join(server.args)} to see the error."
    pid, has_exited = int(reply), False
    try:
        has_exited = bool(select.select([server.stdout], [], [], timeout)[0])
    finally:
        if not has_exited:
            os.kill(pid, signal.SIGKILL)
        exit_code = int(server.stdout.readline())
    if not has_exited:
        raise TimeoutError(f"Process {pid} timed out after {timeout} s:\n{read_log_tail(log_file)}")
    return exit_code


def read_log_tail(log_file):
    return log_file.read_text(errors="replace")[-6000:]


def run_in_new_process(function, *arguments, address=None, timeout=800, expected_exit_code=0, **variables):
    """Return `function(*arguments)`, computed in a new process that connects to the Ray cluster at `address`.

    The process is forked from the fork server, unless `variables` sets environment variables: libraries read those at
    import, so they need a new interpreter. With a non-zero `expected_exit_code`, the result is None.
    """
    environment = build_environment(address, **variables)
    with tempfile.TemporaryDirectory() as directory:
        exchange_file, log_file = Path(directory, "exchange.pkl"), Path(directory, "output.log")
        command = build_command(function, arguments, exchange_file)
        with log_file.open("ab") as log:
            if variables:
                exit_code = subprocess.run(command, env=environment, stdout=log, stderr=log, timeout=timeout).returncode
            else:
                exit_code = run_forked(exchange_file, log_file, environment, timeout)
        assert exit_code == expected_exit_code, f"Exit code {exit_code}:\n{read_log_tail(log_file)}"
        return pickle.loads(exchange_file.read_bytes()) if exit_code == 0 else None


def run_pickled_call(exchange_file):
    function, arguments = pickle.loads(Path(exchange_file).read_bytes())
    Path(exchange_file).write_bytes(pickle.dumps(function(*arguments)))


class Batch(dict):
    """The results of many cases run in one process. Looking up a case that raised fails only that case."""

    @classmethod
    def run(cls, function, cases):
        batch = cls()
        for case in cases:
            try:
                batch[case] = function(case), None
            except Exception:
                batch[case] = None, traceback.format_exc()
        return batch

    def __getitem__(self, case):
        result, failure = super().__getitem__(case)
        assert failure is None, failure
        return result


if __name__ == "__main__":
    run_pickled_call(sys.argv[1])
