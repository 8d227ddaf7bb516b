"""A simulator in a process of its own on 127.0.0.1, and environments that reach it in three ways."""

import contextlib
import socket
import subprocess
import sys

import gymnasium as gym
import numpy as np

SERVER_SOURCE = """
import socket, sys, threading

server, commands = socket.create_server(("127.0.0.1", 0)), []
print(server.getsockname()[1], flush=True)


def serve(connection):
    for line in connection.makefile():
        if line != "count\\n":
            commands.append(line)
        episode_length = commands[::-1].index("reset\\n") if "reset\\n" in commands else -1000
        connection.sendall(b"%d\\n" % (commands.count("step\\n") if line == "count\\n" else episode_length))


def accept():
    while True:
        threading.Thread(target=serve, args=[server.accept()[0]], daemon=True).start()


threading.Thread(target=accept, daemon=True).start()
sys.stdin.read()
"""
EPISODE_LENGTH = 7


@contextlib.contextmanager
def run_simulator():
    """Yield the port of a new simulator. It replies to "reset" and "step" with the length of its open episode."""
    command = [sys.executable, "-S", "-c", SERVER_SOURCE]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield int(process.stdout.readline())


def exchange_message(connection, command):
    connection.sendall(f"{command}\n".encode())
    return int(connection.recv(64))


def request_once(port, command):
    with socket.create_connection(("127.0.0.1", port)) as connection:
        return exchange_message(connection, command)


class SimulatorEnv(gym.Env):
    observation_space = gym.spaces.Box(0, EPISODE_LENGTH, (1,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, config):
        self.port, self.step_count, self.finished_episodes = config["port"], 0, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return np.float32([self.send_command("reset")]), {}

    def step(self, action):
        self.step_count += 1
        simulator_step_count = self.send_command("step")
        assert simulator_step_count == self.step_count, "the simulator is in another episode"
        self.finished_episodes += self.step_count == EPISODE_LENGTH
        return np.float32([self.step_count]), float(action), self.step_count == EPISODE_LENGTH, False, {}


class AttributeClient(SimulatorEnv):
    """Connects at its first reset."""

    def __init__(self, config):
        super().__init__(config)
        self.connection, self.has_started, self.local_port = None, False, 0

    def send_command(self, command):
        if not self.has_started:
            self.connection, self.has_started = socket.create_connection(("127.0.0.1", self.port)), True
            self.local_port = self.connection.getsockname()[1]
        return exchange_message(self.connection, command)


CONNECTIONS = {}


def send_through_global(port, command):
    if port not in CONNECTIONS:
        CONNECTIONS[port] = socket.create_connection(("127.0.0.1", port))
    return exchange_message(CONNECTIONS[port], command)


class GlobalClient(SimulatorEnv):
    def send_command(self, command):
        return send_through_global(self.port, command)


class RequestClient(SimulatorEnv):
    def send_command(self, command):
        return request_once(self.port, command)


CLIENTS = (AttributeClient, GlobalClient, RequestClient)


class CountingEnv(SimulatorEnv):
    """Needs no simulator."""

    def __init__(self, config):
        super().__init__({"port": None})

    def send_command(self, command):
        return self.step_count
