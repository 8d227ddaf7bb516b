"""Access to an algorithm, its runners, its learners and the cluster, in the terms of any supported Ray."""

from __future__ import annotations

import importlib
import logging
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, cast

import ray
from ray.exceptions import RayError

from rllib_restore_fix.compat.features import find_symbol, has_parameter
from rllib_restore_fix.compat.settings import SETTING_NAMES, get_config
from rllib_restore_fix.compat.stacks import LEARNER_STACK, get_stack_name
from rllib_restore_fix.console import log_safely
from rllib_restore_fix.errors import describe_error

if TYPE_CHECKING:
    from ray.rllib.algorithms.algorithm import Algorithm
    from ray.rllib.core.learner.learner_group import LearnerGroup
    from ray.rllib.env.env_runner import EnvRunner
    from ray.rllib.env.env_runner_group import EnvRunnerGroup
    from ray.rllib.utils.actor_manager import CallResult, FaultTolerantActorManager

ResultT = TypeVar("ResultT")


def get_constructor_arguments(algorithm: Algorithm) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the positional and keyword arguments with which RLlib would construct `algorithm` again."""
    if hasattr(algorithm, "get_ctor_args_and_kwargs"):
        return algorithm.get_ctor_args_and_kwargs()
    return (algorithm.config,), {}


def call_on_checkpoint_loaded(algorithm: Algorithm) -> None:
    """Run the `on_checkpoint_loaded` callbacks of `algorithm`."""
    make_callback = find_symbol("ray.rllib.callbacks.utils:make_callback")
    if make_callback is None:
        # Ray 2.7's base class lacks the method.
        if callback := getattr(algorithm.callbacks, "on_checkpoint_loaded", None):
            callback(algorithm=algorithm)
        return
    make_callback(
        "on_checkpoint_loaded",
        callbacks_objects=algorithm.callbacks,
        callbacks_functions=get_config(algorithm).callbacks_on_checkpoint_loaded,
        kwargs={"algorithm": algorithm},
    )


def get_runner_group(algorithm: Algorithm, evaluation: bool) -> EnvRunnerGroup | None:
    """Return the group of evaluation runners or of training runners, or None if `algorithm` has no such group."""
    name, old_name = ("eval_env_runner_group", "evaluation_workers") if evaluation else ("env_runner_group", "workers")
    return getattr(algorithm, old_name if old_name in vars(algorithm) and name not in vars(algorithm) else name)


def get_local_runner(group: EnvRunnerGroup) -> EnvRunner | None:
    """Return the runner of `group` that is in this process, or None if it has only remote runners."""
    return group.local_env_runner if hasattr(group, "local_env_runner") else group.local_worker()  # type: ignore[attr-defined]


def get_actor_manager(group: EnvRunnerGroup | LearnerGroup) -> FaultTolerantActorManager:
    """Return the manager of the remote actors of `group`."""
    manager = getattr(group, "_WorkerSet__worker_manager", None) or group._worker_manager
    return cast("FaultTolerantActorManager", manager)


def tolerates_runner_failures(group: EnvRunnerGroup) -> bool:
    """Return whether RLlib continues when a runner of `group` dies, by restarting or ignoring it."""
    names = ("ignore_env_runner_failures", "restart_failed_env_runners")
    return any(getattr(group._remote_config, SETTING_NAMES.get(name, name)) for name in names)


def get_aggregator_manager(algorithm: Algorithm) -> FaultTolerantActorManager | None:
    """Return the manager of the actors that run the learner connector for IMPALA and APPO, or None."""
    # The Policy stack's aggregators have the same attribute, but no connectors.
    is_learner_stack = get_stack_name(get_config(algorithm)) == LEARNER_STACK
    return getattr(algorithm, "_aggregator_actor_manager", None) if is_learner_stack else None


def call_remote_actors(
    manager: FaultTolerantActorManager,
    calls: Mapping[int, Callable[[Any], ResultT]],
    timeout: float,
    marks_unhealthy: bool,
) -> list[ResultT]:
    """Call a function on each of several remote runners or aggregators.

    Args:
        manager: The manager of the actors.
        calls: Maps an actor's index to the function to call with that actor.
        timeout: The maximum time to wait for the results, in seconds.
        marks_unhealthy: Whether an actor whose call fails is taken out of service until RLlib has restored it.

    Returns:
        The results, without those of actors that are unhealthy, die or time out.
    """
    actors: dict[int, Any] = manager.actors()
    refs = {index: actors[index].apply.remote(call) for index, call in calls.items() if manager.is_actor_healthy(index)}
    ready_refs = ray.wait(list(refs.values()), num_returns=len(refs), timeout=float(timeout))[0] if refs else []
    results = []
    for index, ref in refs.items():
        try:
            if ref in ready_refs:
                results.append(ray.get(ref))
        except RayError as error:
            log_safely(logging.WARNING, f"The call to actor {index} failed: {describe_error(error)}")
            if marks_unhealthy:
                manager.set_actor_state(index, healthy=False)
    return results


def call_remote_learners(group: LearnerGroup, calls: Mapping[int, Callable[[Any], object]]) -> list[CallResult]:
    """Call a function on each of several remote learners, healthy or not.

    Args:
        group: The group that contains the learners.
        calls: Maps a learner's index to the function to call with that learner.

    Returns:
        The result or the error of each call.
    """
    options: dict[str, Any] = {"remote_actor_ids": list(calls)}
    manager = get_actor_manager(group)
    if has_parameter(manager.foreach_actor, "kwargs"):
        options["kwargs"] = [{}] * len(calls)
    results = manager.foreach_actor(list(calls.values()), healthy_only=False, **options)
    return cast("list[CallResult]", list(results))


def get_available_resources_per_node() -> list[dict[str, float]]:
    """Return the free resources of each node of the cluster."""
    state = importlib.import_module("ray._private.state")
    get_resources = getattr(state, "available_resources_per_node", None) or state.state._available_resources_per_node
    return list(get_resources().values())


def runners_seed_their_envs() -> bool:
    """Return whether a Learner stack runner passes a seed to its environment's first reset."""
    return "_seed" in find_symbol("ray.rllib.env.env_runner:EnvRunner").__init__.__code__.co_names
