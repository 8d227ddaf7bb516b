"""Runs an audit: a run that saves, its continuation in a new process, and an uninterrupted run."""

import dataclasses
import itertools
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import cast

import gymnasium as gym
import ray
from ray import cloudpickle
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.policy.policy import PolicySpec
from ray.tune.registry import KNOWN_CATEGORIES, _global_registry

from rllib_restore_fix.algorithms import FullStateAlgorithm, restorable
from rllib_restore_fix.audit.causes import find_config_causes, infer_causes_from_runs
from rllib_restore_fix.audit.findings import find_lost_state
from rllib_restore_fix.audit.report import AuditReport
from rllib_restore_fix.audit.subprocess_main import MODULE_NAME, RunResult, RunSpec
from rllib_restore_fix.config.environment import require_env
from rllib_restore_fix.errors import ConfigError, RestoreError
from rllib_restore_fix.serialization.nested import Children, get_container_items, iter_leaves
from rllib_restore_fix.state.codec.portable_class import unwrap_class

_DEFAULT_HASH_SEED, _HASH_SEED_COUNT, _MAX_ORDERED_IDS = 1, 16, 32
_PRINT_SET_ORDER = "import sys; print(*map(sys.argv.index, set(sys.argv[1:])))"
_LOG_TAIL_LINES = 80


def audit_resume(
    config: AlgorithmConfig,
    algorithm_class: type[Algorithm] | None = None,
    *,
    before: int = 3,
    after: int = 3,
    stock: bool = False,
    ignore: Collection[str] = (),
    pinned: Collection[str] = (),
    announce: Callable[[str], object] = lambda description: None,
) -> AuditReport:
    """Test whether `config` resumes exactly from a checkpoint.

    Trains, saves, restores in a new process and continues training. Every attribute of the restored algorithm and
    its workers is compared with the saved one, and the later iterations with those of an uninterrupted run. The
    three or four runs execute in subprocesses, one at a time, on the current Ray cluster if there is one.

    Args:
        config: The config to audit. A copy is scaled down to the cluster if necessary.
        algorithm_class: The class to train; by default `config.algo_class`.
        before: The number of iterations before the save. If the weights have not changed by then, training
            continues until they do, up to 100 iterations.
        after: The number of iterations after the save.
        stock: Whether to audit plain RLlib instead of `restorable(algorithm_class)`.
        ignore: The attributes that are not state, such as caches, each as "name" or "Class.name".
        pinned: The names of the settings that must not be scaled down.
        announce: Called with a one-line description before each run.

    Returns:
        The lost state and the causes of nondeterminism. The report is true if the resume was exact.

    Raises:
        ConfigError: An argument is invalid, the environment is not registered, the config cannot be scheduled on
            the cluster, or no weight changes in 100 iterations.
        RestoreError: A run failed. The message contains the cause or the end of the run's output.
    """
    if not isinstance(config, AlgorithmConfig):
        raise ConfigError(f"audit_resume() takes an AlgorithmConfig, but got {type(config).__name__}.")
    if min(before, after) < 1:
        raise ConfigError(f"before and after must be at least 1, but got before={before} and after={after}.")
    audited_class = _get_audited_class(algorithm_class or cast("type[Algorithm]", config.algo_class), stock)
    require_env(config, "Register it with ray.tune.register_env.")
    env_spec = gym.registry.get(config.env) if isinstance(config.env, str) else None
    spec = RunSpec(audited_class, config, stock, before, after, set(pinned), _get_registry_entries(config), env_spec)
    user_hash_seed = re.fullmatch(r"\d+", os.environ.get("PYTHONHASHSEED", ""))
    hash_seed = int(user_hash_seed[0]) if user_hash_seed else _DEFAULT_HASH_SEED
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        checkpoint = directory / "checkpoint"

        def execute_run(description: str, spec: RunSpec, hash_seed: int) -> RunResult:
            announce(description)
            return _run_in_subprocess(spec, hash_seed, directory, description)

        saving_run = execute_run(
            "Training, saving and continuing", dataclasses.replace(spec, save_to=checkpoint), hash_seed
        )
        resumed_run = execute_run(
            "Restoring in a new process and continuing", dataclasses.replace(spec, restore_from=checkpoint), hash_seed
        )
        spec = dataclasses.replace(spec, iterations_before=len(saving_run.iterations_before))
        other_hash_seed = hash_seed if user_hash_seed else _find_reordering_hash_seed(saving_run.agent_and_policy_ids)
        control_run = uninterrupted_run = execute_run("Training without interruption", spec, other_hash_seed)
        causes = []
        if uninterrupted_run.iterations != saving_run.iterations:
            causes = find_config_causes(audited_class, config, stock)
            if not causes:
                control_run = execute_run("Training again, because the runs differ", spec, hash_seed)
                causes = infer_causes_from_runs(saving_run, uninterrupted_run, control_run)
    is_repeatable = control_run.iterations == saving_run.iterations
    losses = find_lost_state(spec, saving_run, resumed_run, control_run if is_repeatable else None, ignore)
    return AuditReport(
        lost=losses,
        causes=causes,
        uninterrupted=uninterrupted_run.iterations,
        before_save=saving_run.iterations_before,
        after_restore=resumed_run.iterations_after,
    )


def _get_audited_class(algorithm_class: type[Algorithm], is_stock: bool) -> type[Algorithm]:
    restorable_class = restorable(algorithm_class)
    stock_class = unwrap_class(restorable_class)
    if is_stock and issubclass(stock_class, FullStateAlgorithm):
        raise ConfigError(
            f"{stock_class.__name__} derives from a Restorable class, so it cannot be audited as plain RLlib."
        )
    return stock_class if is_stock else restorable_class


def _get_registry_entries(config: AlgorithmConfig) -> dict[tuple[str, str], object]:
    """Return the registered objects that `config` names. A subprocess is a new Ray job with an empty registry."""

    def get_children(value: object) -> Children | None:
        return [("config", value.config)] if isinstance(value, PolicySpec) else get_container_items(value)

    settings = [config.env, config.input_, config.model, config.evaluation_config, config.policies]
    names = {leaf for _, leaf in iter_leaves(settings, get_children) if isinstance(leaf, str)}
    keys = [(category, name) for category in KNOWN_CATEGORIES for name in names]
    return {key: _global_registry.get(*key) for key in keys if _global_registry.contains(*key)}


def _find_reordering_hash_seed(ids: list[str]) -> int:
    """Return the hash seed under which the order of a set of `ids` differs most from that under the default seed.

    An arbitrary seed may give the same order by chance, which would hide a dependence on it.
    """

    def get_set_order(seed: int) -> list[bytes]:
        command = [sys.executable, "-S", "-c", _PRINT_SET_ORDER, *ids[:_MAX_ORDERED_IDS]]
        return subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": str(seed)}).split()

    def count_inversions(seed: int) -> int:
        order = get_set_order(seed)
        return sum(
            order.index(first) > order.index(second) for first, second in itertools.combinations(default_order, 2)
        )

    default_order = get_set_order(_DEFAULT_HASH_SEED)
    return max(range(_DEFAULT_HASH_SEED + 1, _DEFAULT_HASH_SEED + _HASH_SEED_COUNT), key=count_inversions)


def _run_in_subprocess(spec: RunSpec, hash_seed: int, directory: Path, description: str) -> RunResult:
    exchange_file, log_file = directory / "exchange.pkl", directory / "log.txt"
    exchange_file.write_bytes(cloudpickle.dumps(spec))
    variables = {"PYTHONHASHSEED": str(hash_seed), "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    if ray.is_initialized():
        variables["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address
    with log_file.open("wb") as stream:
        command = [sys.executable, "-m", MODULE_NAME, str(exchange_file)]
        exit_code = subprocess.call(command, env=os.environ | variables, stdout=stream, stderr=stream)
    outcome: RunSpec | RunResult | RestoreError = cloudpickle.loads(exchange_file.read_bytes())
    if isinstance(outcome, RunSpec):  # The subprocess exited without writing an outcome.
        log_tail = "\n".join(log_file.read_text(errors="replace").splitlines()[-_LOG_TAIL_LINES:])
        raise RestoreError(f"{description} failed with exit code {exit_code}. Its output ends with:\n{log_tail}")
    if isinstance(outcome, RestoreError):
        raise outcome
    return outcome
