"""The modules that were added or removed during training, as in self-play, and the mapping of agents to modules."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypedDict, cast

from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.policy.policy import PolicySpec

from rllib_restore_fix import compat
from rllib_restore_fix.errors import RestoreError
from rllib_restore_fix.serialization.columns import PickledValue, UnavailableValue
from rllib_restore_fix.state.common.modules import (
    FingerprintedValue,
    apply_policy_mapping,
    capture_policy_mapping,
    diff_module_ids,
)
from rllib_restore_fix.state.core.part import Part, RestoreContext, SaveContext
from rllib_restore_fix.state.learner_stack.weights import get_device, get_modules, get_root_module

if TYPE_CHECKING:
    from ray.rllib.algorithms.algorithm import Algorithm
    from ray.rllib.core.learner.learner import Learner
    from ray.rllib.core.learner.learner_group import LearnerGroup
    from ray.rllib.core.rl_module.multi_rl_module import MultiRLModule
    from ray.rllib.env.env_runner import EnvRunner
    from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner


class ModulesState(TypedDict):
    """The stored modules of a learner or runner."""

    specs: dict[str, Any]
    """By module id. Captured as a `PickledValue`, and loaded as an `RLModuleSpec` or an `UnavailableValue`."""
    overrides: dict[str, Any]
    """`algorithm_config_overrides_per_module`."""
    routing: dict[str, FingerprintedValue]
    """The result of `capture_policy_mapping`."""


class ConfigModulesState(TypedDict):
    """The stored multi-agent settings of the algorithm's config."""

    names: list[str]
    spec: object
    """The config's `_rl_module_spec`."""
    overrides: dict[str, Any]
    routing: dict[str, FingerprintedValue]


def _capture_modules(worker: Learner | EnvRunner, context: SaveContext) -> ModulesState | None:
    config = compat.get_config(worker)
    if not compat.is_multi_agent(config):
        return None
    return {
        "specs": {
            module_id: PickledValue(f"the spec of module {module_id!r}", RLModuleSpec.from_module(module))
            for module_id, module in get_modules(worker).items()
        },
        "overrides": config.algorithm_config_overrides_per_module,
        "routing": capture_policy_mapping(config),
    }


def _check_modules(worker: Learner | EnvRunner, saved: ModulesState, context: RestoreContext) -> None:
    added_ids, _ = diff_module_ids(get_modules(worker), saved["specs"], context)
    for module_id in added_ids:
        if isinstance(spec := saved["specs"][module_id], UnavailableValue):
            raise RestoreError(f"Cannot rebuild module {module_id!r}: {spec.reason}.")


def _apply_learner_modules(learner: Learner, saved: ModulesState, context: RestoreContext) -> None:
    added_ids, removed_ids = diff_module_ids(get_modules(learner), saved["specs"], context)
    for module_id in added_ids:
        spec, overrides = saved["specs"][module_id], saved["overrides"].get(module_id)
        learner.add_module(module_id=module_id, module_spec=spec, config_overrides=overrides)
    for module_id in removed_ids:
        learner.remove_module(module_id)
    apply_policy_mapping(learner.config, saved["routing"], context)


def _apply_runner_modules(runner: MultiAgentEnvRunner, saved: ModulesState, context: RestoreContext) -> None:
    added_ids, removed_ids = diff_module_ids(get_modules(runner), saved["specs"], context)
    multi_module = cast("MultiRLModule", get_root_module(runner))
    for module_id in added_ids:
        module = saved["specs"][module_id].build()
        multi_module.add_module(module_id, module.to(get_device(runner)) if hasattr(module, "to") else module)
    for module_id in removed_ids:
        multi_module.remove_module(module_id)
    apply_policy_mapping(runner.config, saved["routing"], context)


def _capture_config_modules(algorithm: Algorithm, context: SaveContext) -> ConfigModulesState | None:
    config = compat.get_config(algorithm)
    if not compat.is_multi_agent(config):
        return None
    return {
        "names": list(config.policies),
        "spec": PickledValue("the config's rl_module_spec", config._rl_module_spec),
        "overrides": config.algorithm_config_overrides_per_module,
        "routing": capture_policy_mapping(config),
    }


def _apply_config_modules(algorithm: Algorithm, saved: ConfigModulesState, context: RestoreContext) -> None:
    for config in (compat.get_config(algorithm), cast("LearnerGroup", algorithm.learner_group).config):
        added_ids, removed_ids = diff_module_ids(config.policies, saved["names"], context)
        for module_id in added_ids:
            config.policies[module_id] = PolicySpec()
            if module_id in saved["overrides"]:
                config.algorithm_config_overrides_per_module[module_id] = saved["overrides"][module_id]
        for module_id in removed_ids:
            del config.policies[module_id]
            config.algorithm_config_overrides_per_module.pop(module_id, None)
        if (added_ids or removed_ids) and not isinstance(saved["spec"], UnavailableValue):
            config["_rl_module_spec"] = saved["spec"]
        apply_policy_mapping(config, saved["routing"], context)


ALGORITHM_MODULES: Part[Algorithm, ConfigModulesState] = Part("modules", _capture_config_modules, _apply_config_modules)
LEARNER_MODULES: Part[Learner, ModulesState] = Part("modules", _capture_modules, _apply_learner_modules, _check_modules)
# Ray 2.40's aggregators have no module.
AGGREGATOR_MODULES: Part[Any, ModulesState] = Part(
    "modules",
    lambda worker, context: _capture_modules(worker, context) if get_modules(worker) else None,
    lambda worker, saved, context: _apply_runner_modules(worker, saved, context) if get_modules(worker) else None,
    lambda worker, saved, context: _check_modules(worker, saved, context) if get_modules(worker) else None,
)
RUNNER_MODULES: Part[MultiAgentEnvRunner, ModulesState] = Part(
    "modules", _capture_modules, _apply_runner_modules, _check_modules
)
