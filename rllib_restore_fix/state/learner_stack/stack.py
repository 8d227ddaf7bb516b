"""The Learner stack's parts for each role, and its hooks."""

import contextlib
import gc
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModule

from rllib_restore_fix import compat
from rllib_restore_fix.state.common.recording import RECORDING
from rllib_restore_fix.state.common.rng import RNG
from rllib_restore_fix.state.common.torch_optimizer import get_parameters
from rllib_restore_fix.state.common.user_state import MODULE_KEY_PREFIX, make_user_state_part
from rllib_restore_fix.state.core.part import Part
from rllib_restore_fix.state.core.stack import Stack
from rllib_restore_fix.state.core.workers import (
    AGGREGATOR,
    ALGORITHM,
    EVAL_RUNNER,
    LEARNER,
    PRIMARY_LEARNER,
    RUNNER,
    RUNNER_ROLES,
    Worker,
    WorkerId,
    call_on_workers,
)
from rllib_restore_fix.state.learner_stack import metrics, offline, queues, rllib_files
from rllib_restore_fix.state.learner_stack.coefficients import COEFFICIENTS
from rllib_restore_fix.state.learner_stack.connectors import CONNECTORS, MERGED_CONNECTORS, get_connectors
from rllib_restore_fix.state.learner_stack.counters import (
    ALGORITHM_COMPONENTS,
    ALGORITHM_COUNTERS,
    LEARNER_COUNTERS,
    RUNNER_COUNTERS,
)
from rllib_restore_fix.state.learner_stack.env import ENV, get_open_episodes, list_envs, seed_env
from rllib_restore_fix.state.learner_stack.metrics import AGGREGATOR_METRICS, METRICS, RUNNER_METRICS
from rllib_restore_fix.state.learner_stack.modules import (
    AGGREGATOR_MODULES,
    ALGORITHM_MODULES,
    LEARNER_MODULES,
    RUNNER_MODULES,
)
from rllib_restore_fix.state.learner_stack.optimizers import OPTIMIZERS
from rllib_restore_fix.state.learner_stack.weights import WEIGHTS, get_device, get_modules
from rllib_restore_fix.state.user.process import WorkerObjects
from rllib_restore_fix.state.user.worker_objects import (
    add_network_objects,
    has_custom_code,
    list_stored_items,
    list_worker_objects,
)

# The stored key of the state that a `MultiRLModule` provides through the state protocol.
_MULTI_MODULE_KEY = "modules"


def _get_user_state_candidates(worker: Worker) -> dict[str, object]:
    candidates: dict[str, object] = {}
    if isinstance(multi_module := getattr(worker, "module", None), MultiRLModule):
        candidates[_MULTI_MODULE_KEY] = multi_module
    candidates |= {f"{MODULE_KEY_PREFIX}{module_id}": module for module_id, module in get_modules(worker).items()}
    return candidates | get_connectors(worker)


USER_STATE = make_user_state_part(_get_user_state_candidates)
# Modules are first, because other parts load into them. RNG state is last, because other parts may consume it.
_RUNNER_PARTS = (RUNNER_MODULES, WEIGHTS, RUNNER_COUNTERS, RUNNER_METRICS, CONNECTORS, ENV, RECORDING, USER_STATE, RNG)


class LearnerStack(Stack):
    """The stack of RLModules, Learners and EnvRunners."""

    primary_worker = PRIMARY_LEARNER
    parts: ClassVar[dict[str, tuple[Part[Any, Any], ...]]] = {
        ALGORITHM: (
            ALGORITHM_MODULES, ALGORITHM_COUNTERS, METRICS, MERGED_CONNECTORS, queues.ALGORITHM_QUEUES,
            offline.DATASET_POSITION, USER_STATE, RNG,
        ),
        LEARNER: (
            LEARNER_MODULES, WEIGHTS, OPTIMIZERS, COEFFICIENTS, LEARNER_COUNTERS, METRICS, CONNECTORS,
            queues.LEARNER_QUEUES, USER_STATE, RNG,
        ),
        RUNNER: _RUNNER_PARTS,
        EVAL_RUNNER: _RUNNER_PARTS,
        # An aggregator's weights are not saved, because RLlib never trains or updates them.
        AGGREGATOR: (AGGREGATOR_MODULES, AGGREGATOR_METRICS, CONNECTORS, USER_STATE, RNG),
    }  # fmt: skip

    prepare_step = staticmethod(offline.record_preprocessing_weights)
    wait_until_idle = staticmethod(queues.wait_for_learners)
    discard_requests_in_flight = staticmethod(queues.discard_requests_in_flight)
    finish_restore = staticmethod(metrics.register_step_baselines)
    get_lifetime_steps = staticmethod(metrics.get_lifetime_steps)
    write_rllib_files = staticmethod(rllib_files.write_rllib_files)

    @contextlib.contextmanager
    def wrap_setup(self, algorithm: Algorithm) -> Iterator[None]:
        """Install a `SavableMetricsLogger`, and seed the environments in Ray versions that do not."""
        stats = metrics.get_metrics_logger(algorithm).stats
        logger_options = compat.get_metrics_logger_options(compat.get_config(algorithm), root=True)
        algorithm.metrics = metrics.SavableMetricsLogger(**logger_options)
        algorithm.metrics.stats = stats
        yield
        if compat.get_config(algorithm).seed is not None and not compat.runners_seed_their_envs():
            for role in RUNNER_ROLES:
                call_on_workers(algorithm, role, seed_env)

    def close_data_readers(self, algorithm: Algorithm) -> None:
        if offline.has_offline_data(algorithm):
            # Open iterators log errors if they are garbage-collected after Ray has shut down.
            offline.close_iterators(algorithm)
            gc.collect()

    def get_devices(self, worker: Worker, worker_id: WorkerId) -> dict[str, str]:
        device = get_device(worker) if worker_id.role not in (ALGORITHM, AGGREGATOR) else None
        return {worker_id.role: str(device)} if device else {}

    def list_networks(self, worker: Worker) -> list[object]:
        return list(get_modules(worker).values())

    def list_user_objects(self, worker: Worker, role: str) -> WorkerObjects:
        modules = {f"{MODULE_KEY_PREFIX}{module_id}": module for module_id, module in get_modules(worker).items()}
        components = {name: value for name, value in _get_user_state_candidates(worker).items() if name not in modules}
        roots, handles = list_worker_objects(worker, components, modules)
        envs = list_envs(worker) if role in RUNNER_ROLES else []
        if has_custom_code(roots):
            add_network_objects(roots, handles, modules)
            for name, optimizer in getattr(worker, "_named_optimizers", {}).items():
                handles[f"optimizer {name}"] = optimizer
                parameters = enumerate(get_parameters(optimizer))
                handles |= {f"optimizer {name}/{index}": parameter for index, parameter in parameters}
        return WorkerObjects(roots, handles, envs, list_stored_items(worker) | get_open_episodes(worker))

    def load_custom_components(self, algorithm: Algorithm, directory: Path) -> None:
        for name, component in algorithm.get_checkpointable_components():
            if name not in ALGORITHM_COMPONENTS and (directory / name).is_dir():
                component.restore_from_path(directory / name)


STACK = LearnerStack()
