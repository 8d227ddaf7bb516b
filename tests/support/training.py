"""Builds and trains algorithms, and hashes their weights for bit-exact comparisons."""

import hashlib

import numpy as np
import tree

from rllib_restore_fix import restorable


def build_algorithm(config):
    return restorable(config.algo_class)(config)


def hash_weights(algorithm):
    owner = algorithm if algorithm.learner_group is None else algorithm.learner_group
    leaves = tree.flatten(owner.get_weights())
    return hashlib.sha256(b"".join(np.asarray(leaf).tobytes() for leaf in leaves)).hexdigest()


def train_iterations(algorithm, iterations):
    """Train for `iterations` iterations, and return the weight hash and the deterministic metrics of each."""
    observed = []
    for _ in range(iterations):
        result = algorithm.train()
        reported = {
            f"{section}/{key}": repr(value)
            for section, metrics in (("train", result), ("evaluation", result.get("evaluation", {})))
            for key, value in metrics.get("env_runners", metrics).items()
            if key.startswith(("episode_return", "episode_reward", "episode_len", "num_env_steps_sampled"))
            and not any(rate in key for rate in ("throughput", "per_second"))
        }
        observed.append(reported | {"iteration": result["training_iteration"], "weights": hash_weights(algorithm)})
    return observed


def train_and_save(config, directory, iterations=3):
    algorithm = build_algorithm(config)
    train_iterations(algorithm, iterations)
    algorithm.save(directory)
    return algorithm


def get_trained_network(algorithm):
    """Return the torch module of the default policy, which must be trained in this process."""
    if algorithm.learner_group is None:
        return algorithm.get_policy().model
    return algorithm.learner_group._learner.module["default_policy"]
