"""Imports torch and RLlib once, then forks a child for each request, which saves about 5 s for each process.

The server imports no code of the package, builds no algorithm and never connects to Ray, so its children share only
the state of freshly imported libraries. A request is one JSON line on stdin. The server replies with two lines on
stdout: the child's process id, then its exit code.
"""

import gc
import importlib
import json
import os
import random
import sys

from support.processes import run_pickled_call

PRELOADED_MODULES = (
    "pytest",
    "torch",
    "torch._dynamo",  # The first optimizer imports it.
    "ray.tune",
    "ray.rllib.algorithms.ppo",
    "ray.rllib.algorithms.sac",
)


def wait_for_fork(requests, replies):
    """Return the request in each child. The server exits when `requests` is closed."""
    for line in requests:
        pid = os.fork()
        if pid == 0:
            return json.loads(line)
        print(pid, file=replies, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), file=replies, flush=True)
    os._exit(0)


def reseed_global_rngs():
    """Children would otherwise start with equal RNG states, which could hide an RNG that was not restored."""
    import numpy as np
    import torch

    random.seed()
    np.random.seed()
    torch.default_generator.seed()


def main():
    with os.fdopen(os.dup(0)) as requests, os.fdopen(os.dup(1), "w") as replies:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        variables_before = dict(os.environ)
        for name in PRELOADED_MODULES:
            importlib.import_module(name)
        variables_set_by_imports = dict(os.environ.items() - variables_before.items())
        gc.freeze()
        request = wait_for_fork(requests, replies)
    log_descriptor = os.open(request["log_file"], os.O_WRONLY | os.O_APPEND)
    os.dup2(log_descriptor, sys.stdout.fileno())
    os.dup2(log_descriptor, sys.stderr.fileno())
    os.chdir(request["working_directory"])
    os.environ.clear()
    os.environ.update(request["environment"] | variables_set_by_imports)
    reseed_global_rngs()
    run_pickled_call(request["exchange_file"])


if __name__ == "__main__":
    main()
