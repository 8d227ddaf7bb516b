"""The one place that knows Ray's versions apart. The rest of the package uses the newest Ray's names."""

import importlib
import math
import pkgutil
import re
import types
from typing import TYPE_CHECKING, Any, cast

import ray

from rllib_restore_fix.errors import ConfigError, RestoreError

if TYPE_CHECKING:
    from ray.rllib.algorithms.algorithm import Algorithm
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
    from ray.rllib.core.learner.learner import Learner
    from ray.rllib.env.env_runner import EnvRunner

SUPPORTED = ((2, 9), (2, 40), (2, 48), (2, 61))
SUPPORTED_NAMES = [f"{major}.{minor}" for major, minor in SUPPORTED]
_VERSION = tuple(map(int, re.findall(r"\d+", ray.__version__)[:2]))
if _VERSION not in SUPPORTED:
    raise RestoreError(
        f"rllib_restore_fix does not support Ray {ray.__version__}, whose state it could not save in full. Install "
        + " or ".join(f"'ray[rllib,tune]=={name}.*'" for name in SUPPORTED_NAMES)
        + "."
    )
_IS_OLD = _VERSION == (2, 9)
_BEFORE_2_48, _BEFORE_2_61 = _VERSION < (2, 48), _VERSION < (2, 61)

LEARNER_STACK, POLICY_STACK, TF_DREAMER = "learner_stack", "policy_stack", "tf_dreamer"
STACK_SWITCHES = ("enable_rl_module_and_learner", "enable_env_runner_and_connector_v2")
OLD_SETTING_NAMES = {
    "num_env_runners": "num_rollout_workers",
    "num_envs_per_env_runner": "num_envs_per_worker",
    "num_cpus_per_env_runner": "num_cpus_per_worker",
    "num_gpus_per_env_runner": "num_gpus_per_worker",
    "custom_resources_per_env_runner": "custom_resources_per_worker",
    "evaluation_num_env_runners": "evaluation_num_workers",
    "num_learners": "num_learner_workers",
    "num_gpus_per_learner": "num_gpus_per_learner_worker",
    "num_cpus_per_learner": "num_cpus_per_learner_worker",
    "num_cpus_for_main_process": "num_cpus_for_local_worker",
    "ignore_env_runner_failures": "ignore_worker_failures",
    "restart_failed_env_runners": "recreate_failed_workers",
    "max_num_env_runner_restarts": "max_num_worker_restarts",
    "delay_between_env_runner_restarts_s": "delay_between_worker_restarts_s",
    "num_consecutive_env_runner_failures_tolerance": "num_consecutive_worker_failures_tolerance",
    "env_runner_health_probe_timeout_s": "worker_health_probe_timeout_s",
    "env_runner_restore_timeout_s": "worker_restore_timeout_s",
    "validate_env_runners_after_construction": "validate_workers_after_construction",
    "max_requests_in_flight_per_env_runner": "max_requests_in_flight_per_sampler_worker",
    "num_aggregator_actors_per_learner": "num_aggregation_workers",
    "minibatch_size": "sgd_minibatch_size",
    "num_epochs": "num_sgd_iter",
}
_RENAMED_LATE = {"num_aggregator_actors_per_learner": "num_aggregation_workers"}
SETTING_NAMES: dict[str, str] = OLD_SETTING_NAMES if _IS_OLD else _RENAMED_LATE if _BEFORE_2_48 else {}
"""What the installed Ray calls the settings that have been renamed."""


def find_symbol(*names: str) -> Any:
    """The first of these `module:name`s that the installed libraries have, or None."""
    for name in names:
        try:
            return pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            continue
    return None


_tune_api = importlib.import_module("ray.train" if _BEFORE_2_48 else "ray.tune")
Checkpoint, RunConfig = _tune_api.Checkpoint, _tune_api.RunConfig
DICT_CHECKPOINT_FILE: str = find_symbol("ray.tune.trainable.trainable:_DICT_CHECKPOINT_FILE_NAME")
RunningMeanStd = find_symbol("gymnasium.wrappers.utils:RunningMeanStd", "gymnasium.wrappers.normalize:RunningMeanStd")
VectorWrapper = find_symbol("gymnasium.vector:VectorWrapper", "gymnasium.vector:VectorEnvWrapper")
LookbackBuffer = find_symbol(
    "ray.rllib.env.utils.infinite_lookback_buffer:InfiniteLookbackBuffer",
    "ray.rllib.env.utils:BufferWithInfiniteLookback",
)
RESUME_ARGUMENT = "resume" if _IS_OLD else "resume_config"
"""The argument of `tune.run` that says whether it resumes."""
CALLBACKS_CAN_REQUEST_SAVE = not _BEFORE_2_61
RUNNERS_SEED_THEIR_ENVS = not _BEFORE_2_48
RUNNERS_REPORT_SYNCED_STEPS = _BEFORE_2_48
CAN_SEEK_IN_DATASETS = not _BEFORE_2_48
"""Before, a Learner's offline data is preprocessed with weights that cannot be given."""


def get_algorithm_class(name: str) -> Any:
    try:
        module = importlib.import_module(f"ray.rllib.algorithms.{name.lower()}.{name.lower()}")
    except ImportError as error:
        raise ConfigError(f"Ray {ray.__version__} cannot provide {name}: {error}.") from error
    return getattr(module, name, None) or getattr(module, name.title())


def get_stack_name(config: Any) -> str:
    if not _IS_OLD and config.enable_rl_module_and_learner and config.framework_str != "torch":
        raise ConfigError(
            f"The Learner stack of Ray {ray.__version__} is supported on torch only. For TensorFlow, use the Policy "
            "stack. For DreamerV3, use Ray 2.9 or 2.61."
        )
    if not _IS_OLD:
        return LEARNER_STACK if config.enable_rl_module_and_learner else POLICY_STACK
    if not config._enable_new_api_stack:
        return POLICY_STACK
    if hasattr(config, "batch_length_T"):
        return TF_DREAMER
    raise ConfigError(
        f"Ray {ray.__version__}'s early Learner stack is supported for DreamerV3 only. "
        "Use experimental(_enable_new_api_stack=False), or upgrade Ray."
    )


def switch_stack(config: Any, learner_stack: bool) -> None:
    if not _IS_OLD:
        config.api_stack(**dict.fromkeys(STACK_SWITCHES, learner_stack))
    elif learner_stack != config._enable_new_api_stack:
        config.experimental(_enable_new_api_stack=learner_stack)


def get_config_attribute(key: str) -> str:
    """The attribute that RLlib sets for a key of a config dict."""
    config = find_symbol("ray.rllib.algorithms.algorithm_config:AlgorithmConfig")
    return str(config._translate_special_keys(key, warn_deprecated=False))


def format_vectorize_mode(name: str) -> str:
    return name.upper() if _BEFORE_2_61 else name.lower()


def is_multi_agent(config: Any) -> bool:
    return bool(config.is_multi_agent() if _BEFORE_2_48 else config.is_multi_agent)


def get_constructor_arguments(algorithm: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return ((algorithm.config,), {}) if _IS_OLD else algorithm.get_ctor_args_and_kwargs()


def get_runner_group(algorithm: Any, evaluation: bool) -> Any:
    names = ("workers", "evaluation_workers") if _IS_OLD else ("env_runner_group", "eval_env_runner_group")
    return getattr(algorithm, names[evaluation])


def get_local_runner(group: Any) -> Any:
    return group.local_worker() if _IS_OLD else group.local_env_runner


def get_actor_manager(group: Any) -> Any:
    """Of a group of runners or learners."""
    return getattr(group, "_WorkerSet__worker_manager", None) or group._worker_manager


def call_remote_runners(group: Any, calls: dict[int, Any], timeout: float) -> list[Any]:
    """Calls a function on each of these runners. Those that are down are left out."""
    healthy = [index for index in calls if index in group.healthy_worker_ids()]
    if not healthy:
        return []
    options = {"remote_worker_ids": healthy, "timeout_seconds": timeout}
    functions = [calls[index] for index in healthy]
    if _IS_OLD:
        return list(group.foreach_worker(functions, local_worker=False, **options))
    foreach = group.foreach_worker if _BEFORE_2_48 else group.foreach_env_runner
    return list(foreach(functions, local_env_runner=False, **options))


def call_remote_learners(group: Any, calls: dict[int, Any]) -> list[Any]:
    options: dict[str, Any] = {"remote_actor_ids": list(calls)}
    options |= {} if _BEFORE_2_48 else {"kwargs": [{}] * len(calls)}
    return list(get_actor_manager(group).foreach_actor(list(calls.values()), healthy_only=False, **options))


def make_training_result(filesystem: Any, path: str, metrics: dict[str, Any]) -> Any:
    """What `Trainable.save` returns and `Trainable.restore` takes."""
    result = find_symbol("ray.train._internal.session:_TrainingResult")
    return result(checkpoint=Checkpoint(path, filesystem), metrics=metrics)


def call_on_checkpoint_loaded(algorithm: Any) -> None:
    if _BEFORE_2_48:
        algorithm.callbacks.on_checkpoint_loaded(algorithm=algorithm)
        return
    find_symbol("ray.rllib.callbacks.utils:make_callback")(
        "on_checkpoint_loaded",
        callbacks_objects=algorithm.callbacks,
        callbacks_functions=algorithm.config.callbacks_on_checkpoint_loaded,
        kwargs={"algorithm": algorithm},
    )


def add_lifetime_steps(metrics: Any, steps: int) -> None:
    """As if a runner had reported them."""
    runners = find_symbol("ray.rllib.utils.metrics.metrics_logger:MetricsLogger")()
    options = {"reduce": "sum"} if _BEFORE_2_61 else {"reduce": "lifetime_sum", "with_throughput": True}
    runners.log_value("num_env_steps_sampled_lifetime", steps, **options)
    (metrics.merge_and_log_n_dicts if _BEFORE_2_48 else metrics.aggregate)([runners.reduce()], key="env_runners")


def get_metrics_logger_options(config: Any, root: bool) -> dict[str, Any]:
    """The arguments of a MetricsLogger."""
    lookup = {} if _BEFORE_2_61 else {"stats_cls_lookup": config.stats_cls_lookup}
    return {} if _BEFORE_2_48 else {"root": root} | lookup


def build_pipeline(config: Any, name: str, spaces: tuple[Any, Any]) -> Any:
    """Without an environment. `name` is "env_to_module" or "module_to_env"."""
    build = getattr(config, f"build_{name}_connector")
    if _BEFORE_2_48:
        return build(types.SimpleNamespace(observation_space=spaces[0], action_space=spaces[1]))
    device = [find_symbol("torch:device")("cpu")] if name == "env_to_module" else []
    return build(None, dict.fromkeys(("__env__", "__env_single__"), spaces), *device)


def get_save_options(config: Any, given: dict[str, Any]) -> dict[str, Any]:
    """The arguments of RLlib's `save_to_path`."""
    return given if _BEFORE_2_48 else {"use_msgpack": config._use_msgpack_checkpoints} | given


def get_mean_return(result: dict[str, Any]) -> float | None:
    """Of training's episodes or, as offline algorithms have none, of evaluation's."""
    for part in (result, result.get("evaluation", {})):
        mean = part.get("episode_reward_mean") if _IS_OLD else part.get("env_runners", {}).get("episode_return_mean")
        if mean is not None and not math.isnan(mean):
            return float(mean)
    return None


def get_available_resources_per_node() -> list[dict[str, float]]:
    state = importlib.import_module("ray._private.state")
    return list(
        (state.state._available_resources_per_node if _IS_OLD else state.available_resources_per_node)().values()
    )


def get_staging_path(storage: Any) -> str:
    """Where Tune's driver writes before it uploads. On Ray 2.9 it outlasts a run, and may be the storage itself."""
    return str(storage.experiment_local_path if _IS_OLD else storage.experiment_driver_staging_path)


def get_default_storage_path() -> str:
    """Newer versions put it into the RunConfig themselves."""
    return str(find_symbol("ray.train._internal.storage:_get_defaults_results_dir")())


def load_tune_snapshot(content: bytes) -> Any:
    if _BEFORE_2_61:
        return find_symbol("ray.tune.utils.serialization:TuneFunctionDecoder")().decode(content.decode())
    return find_symbol("ray.tune.utils.serialization:_loads_with_cloudpickle")(content)


def get_config(holder: "Algorithm | Learner | EnvRunner") -> "AlgorithmConfig":
    """Return `holder.config` with the type that it has after construction. Ray annotates it as optional."""
    return cast("AlgorithmConfig", holder.config)
