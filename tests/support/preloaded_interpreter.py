"""Starts Ray's workers as forks of one process that has already imported torch.

PRELOAD_INTERPRETERS=1 enables it, because those imports would otherwise be much of the run time. `sitecustomize.py`
calls `delegate_to_server` in each new interpreter, which passes its arguments, environment and standard streams to the
server, and then only waits for the fork to exit. The forks are not Ray's descendants, so signal tests cannot use it.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import sys
import traceback

SOCKET_VARIABLE = "PRELOADED_INTERPRETER_SOCKET"
STANDARD_DESCRIPTORS = [0, 1, 2]
# Not Ray, which reads a worker's environment variables when it is imported.
PRELOADED_MODULES = ("torch", "torch._dynamo", "pandas", "pyarrow.dataset", "scipy.signal", "gymnasium", "requests")


def start_server():
    """Import the libraries and fork the server. Call it before this process imports Ray."""
    for name in PRELOADED_MODULES:
        importlib.import_module(name)
    gc.freeze()
    os.environ[SOCKET_VARIABLE] = os.path.join(os.environ["HOME"], "interpreter.sock")
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(os.environ[SOCKET_VARIABLE])
        listener.listen()
        parent_pid = os.getpid()
        if os.fork() == 0:
            exit_code = 1
            try:
                serve_requests(listener, parent_pid)
                exit_code = 0
            except SystemExit as error:
                exit_code = error.code if isinstance(error.code, int) else int(error.code is not None)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(exit_code)


def serve_requests(listener, parent_pid):
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener.settimeout(0.5)
    while os.getppid() == parent_pid:
        with contextlib.suppress(TimeoutError), listener.accept()[0] as connection:
            message, descriptors, _, _ = socket.recv_fds(connection, 1 << 20, len(STANDARD_DESCRIPTORS))
            if os.fork() == 0:
                run_request(json.loads(message), descriptors)
                return
            for descriptor in descriptors:
                os.close(descriptor)


def run_request(request, descriptors):
    from support.fork_server import reseed_global_rngs

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for descriptor, target in zip(descriptors, STANDARD_DESCRIPTORS, strict=True):
        os.dup2(descriptor, target)
        os.close(descriptor)
    sys.stdin, sys.stdout, sys.stderr = sys.__stdin__, sys.__stdout__, sys.__stderr__
    os.chdir(request["working_directory"])
    os.environ.clear()
    os.environ.update(request["environment"])
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    reseed_global_rngs()
    sys.argv = request["arguments"]
    runpy.run_path(sys.argv[0], run_name="__main__")


def delegate_to_server():
    """Exit once a fork of the server has run this interpreter's command, if it is that of a Ray worker."""
    arguments = sys.orig_argv[1:]
    if not "".join(arguments[:1]).endswith("default_worker.py"):
        return
    request = {"arguments": arguments, "environment": dict(os.environ), "working_directory": os.getcwd()}
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.connect(os.environ[SOCKET_VARIABLE])
        socket.send_fds(connection, [json.dumps(request).encode()], STANDARD_DESCRIPTORS)
        connection.recv(1)
    os._exit(0)
