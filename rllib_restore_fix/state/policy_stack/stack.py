"""The Policy stack's parts for each role, and its hooks."""

import contextlib
from collections.abc import Iterator
from typing import Any, ClassVar, cast

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.evaluation.rollout_worker import RolloutWorker
from ray.rllib.policy.policy import Policy

from rllib_restore_fix import compat
from rllib_restore_fix.compat.config_view import ConfigView
from rllib_restore_fix.state.common.recording import RECORDING
from rllib_restore_fix.state.common.rng import RNG, auto_init_ray
from rllib_restore_fix.state.core.attributes import index_by_class_name, select_attributes
from rllib_restore_fix.state.core.part import Part
from rllib_restore_fix.state.core.stack import Stack
from rllib_restore_fix.state.core.workers import (
    ALGORITHM,
    EVAL_RUNNER,
    LEARNER,
    LOCAL_RUNNER,
    RUNNER,
    Worker,
    WorkerId,
    get_runner_group,
)
from rllib_restore_fix.state.policy_stack import queues, rllib_files, user, values
from rllib_restore_fix.state.policy_stack.coefficients import COEFFICIENTS
from rllib_restore_fix.state.policy_stack.connectors import CONNECTORS, get_connectors
from rllib_restore_fix.state.policy_stack.counters import ALGORITHM_COUNTERS, ALGORITHM_METRICS, WORKER_COUNTERS
from rllib_restore_fix.state.policy_stack.env import ENV, list_envs, list_open_episodes
from rllib_restore_fix.state.policy_stack.exploration import EXPLORATION, get_explorations
from rllib_restore_fix.state.policy_stack.inputs import DATASET_POSITION, get_readers, is_policy_server
from rllib_restore_fix.state.policy_stack.modules import ALGORITHM_MODULES, SWAPPED_OUT, WORKER_MODULES
from rllib_restore_fix.state.policy_stack.optimizers import OPTIMIZERS, get_optimizers
from rllib_restore_fix.state.policy_stack.per_policy import get_cached_policies, make_worker_part
from rllib_restore_fix.state.policy_stack.tf_rng import TENSORFLOW_RNG
from rllib_restore_fix.state.policy_stack.weights import TARGET_NETWORKS, WEIGHTS
from rllib_restore_fix.state.policy_stack.worker import FullStateWorker, make_worker_class
from rllib_restore_fix.state.user.origins import is_custom
from rllib_restore_fix.state.user.process import WorkerObjects
from rllib_restore_fix.state.user.worker_objects import (
    add_network_objects,
    get_callbacks,
    has_custom_code,
    list_stored_items,
    list_worker_objects,
)

# Target networks come after every part that may call `set_weights`, which also updates them.
_POLICY_PARTS: tuple[Part[Policy, Any], ...] = (WEIGHTS, OPTIMIZERS, user.POLICY_STATE, TARGET_NETWORKS, EXPLORATION)
# Coefficients come after optimizers and counters, because schedules read the timestep and set learning rates.
_WORKER_PARTS: tuple[Part[Any, Any], ...] = (
    WORKER_MODULES, SWAPPED_OUT, *map(make_worker_part, _POLICY_PARTS), WORKER_COUNTERS, make_worker_part(COEFFICIENTS),
    CONNECTORS, ENV, DATASET_POSITION, RECORDING, user.WORKER_STATE, TENSORFLOW_RNG, RNG,
)  # fmt: skip
_MODEL_ATTRIBUTES = ("model", "target_model")


class PolicyStack(Stack):
    """The stack of Policies in RolloutWorkers. The local worker trains."""

    primary_worker = LOCAL_RUNNER
    parts: ClassVar[dict[str, tuple[Part[Any, Any], ...]]] = {
        ALGORITHM: (
            ALGORITHM_MODULES, ALGORITHM_COUNTERS, ALGORITHM_METRICS, queues.QUEUES, user.ALGORITHM_STATE,
            TENSORFLOW_RNG, RNG,
        ),
        RUNNER: _WORKER_PARTS,
        EVAL_RUNNER: _WORKER_PARTS,
    }  # fmt: skip

    wait_until_idle = staticmethod(queues.wait_for_learner_thread)
    write_rllib_files = staticmethod(rllib_files.write_rllib_files)

    @contextlib.contextmanager
    def wrap_setup(self, algorithm: Algorithm) -> Iterator[None]:
        """Set `env_runner_cls` to a `FullStateWorker` inside the block only, so that the user's value is saved."""
        configs: list[Any] = [algorithm.config]
        evaluation_overrides = compat.get_config(algorithm).evaluation_config
        if evaluation_overrides and "env_runner_cls" in evaluation_overrides:
            configs.append(evaluation_overrides)
        configured_classes = [config["env_runner_cls"] for config in configs]
        try:
            for config, cls in zip(configs, configured_classes, strict=True):
                config["env_runner_cls"] = make_worker_class(cls)
            yield
        finally:
            for config, cls in zip(configs, configured_classes, strict=True):
                config["env_runner_cls"] = cls
        cast(AlgorithmConfig, algorithm.evaluation_config)["env_runner_cls"] = configured_classes[-1]

    def prepare_step(self, algorithm: Algorithm) -> None:
        """Start Ray if the step will synchronize observation filters, which calls `ray.put`."""
        configs: list[Any] = [algorithm.config]
        if compat.get_config(algorithm).evaluation_interval:
            configs.append(algorithm.evaluation_config)
        if any(config.observation_filter != "NoFilter" and config.update_worker_filter_stats for config in configs):
            auto_init_ray()

    def discard_requests_in_flight(self, algorithm: Algorithm) -> None:
        timeout = ConfigView(compat.get_config(algorithm)).env_runner_restore_timeout_s
        compat.get_actor_manager(get_runner_group(algorithm)).fetch_ready_async_reqs(timeout_seconds=timeout)

    def list_networks(self, worker: Worker) -> list[object]:
        return [getattr(policy, "model", None) for policy in get_cached_policies(cast(RolloutWorker, worker)).values()]

    def list_user_objects(self, worker: Worker, role: str) -> WorkerObjects:
        if role == ALGORITHM:
            return WorkerObjects(*list_worker_objects(worker, {}, {}), collections=list_stored_items(worker))
        runner = cast(FullStateWorker, worker)
        # The socket and threads that RLlib's own server inherits from the standard library are not user state.
        readers = [each for each in get_readers(runner) if is_custom(type(each)) or not is_policy_server(each)]
        components: dict[str, object] = dict(index_by_class_name([*readers, runner.output_writer]))
        models, optimizers = dict[str, object](), dict[str, object]()
        for policy_id, policy in get_cached_policies(runner).items():
            prefix = f"policy {policy_id}"
            members = {**get_callbacks(policy), **get_explorations(policy), **get_connectors(policy)}
            components |= {prefix: policy} | {f"{prefix}/{name}": member for name, member in members.items()}
            models |= {
                f"{prefix}/{name}": model for name, model in select_attributes(policy, _MODEL_ATTRIBUTES).items()
            }
            optimizers |= {f"{prefix}/optimizer {name}": each for name, each in get_optimizers(policy).items()}
        roots, handles = list_worker_objects(worker, components, models)
        if has_custom_code(roots):
            add_network_objects(roots, handles, models)
        return WorkerObjects(roots, handles | optimizers, list_envs(runner), {"episodes": list_open_episodes(runner)})

    def get_devices(self, worker: Worker, worker_id: WorkerId) -> dict[str, str]:
        if worker_id.role == ALGORITHM:
            return {}
        policies = get_cached_policies(cast(RolloutWorker, worker)).values()
        devices = next(filter(None, map(_format_devices, policies)), None)
        if not devices:
            return {}
        if worker_id == self.primary_worker:
            return {LEARNER: devices, worker_id.role: devices}
        return {worker_id.role: devices}


def _format_devices(policy: Policy) -> str:
    if not isinstance(policy, values.TF_POLICIES):
        return ", ".join(dict.fromkeys(map(str, getattr(policy, "devices", ()))))
    if policy.get_session():
        return ", ".join(policy.devices)  # type: ignore[union-attr]
    return str(next(iter(values.get_variables(policy))).device)


STACK = PolicyStack()
