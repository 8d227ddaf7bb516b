"""The RolloutWorker subclass that adds the mixin to every policy and exposes the sampler's state to a save."""

from __future__ import annotations

import copy
import functools
import types
from collections import deque
from typing import TYPE_CHECKING, Any, cast

from ray.rllib.evaluation.rollout_worker import RolloutWorker
from ray.rllib.offline import DatasetReader
from ray.rllib.utils.tf_utils import get_tf_eager_cls_if_necessary

from rllib_restore_fix.errors import ConfigError
from rllib_restore_fix.state.codec.portable_class import unwrap_class
from rllib_restore_fix.state.common.rng import auto_init_ray
from rllib_restore_fix.state.policy_stack.connectors import preserve_filter_buffers
from rllib_restore_fix.state.policy_stack.inputs import CountingIterator, get_readers
from rllib_restore_fix.state.policy_stack.mixins import restorable_policy
from rllib_restore_fix.state.policy_stack.modules import fetch_swapped_out_states, get_policy_overrides
from rllib_restore_fix.state.policy_stack.per_policy import get_policy_map

if TYPE_CHECKING:
    import gymnasium as gym
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
    from ray.rllib.evaluation.env_runner_v2 import EnvRunnerV2
    from ray.rllib.evaluation.sampler import SyncSampler
    from ray.rllib.policy.policy import Policy, PolicySpec


class SamplerOutputIterator:
    """Replaces the sampler's generator, in which the unconsumed outputs of the last step would be inaccessible."""

    def __init__(self, runner: EnvRunnerV2) -> None:
        self.runner = runner
        self.pending: deque[Any] = deque()
        """Sample batches and `RolloutMetrics`."""

    def __iter__(self) -> SamplerOutputIterator:
        return self

    def __next__(self) -> Any:
        while not self.pending:
            self.pending.extend(self.runner.step())
        return self.pending.popleft()


class FullStateWorker(RolloutWorker):
    """The class of every Policy stack worker of a restorable algorithm."""

    configured_class: type[RolloutWorker] | None = None
    """The user's `env_runner_cls`."""

    def __init__(self, *, config: AlgorithmConfig, **kwargs: Any) -> None:
        # Policies store this config in RLlib's files, which must load without this package.
        config["env_runner_cls"] = self.configured_class
        self.added_policy_specs: dict[str, tuple[type, gym.Space[Any], gym.Space[Any], dict[str, Any]]] = {}
        """The class, observation space, action space and config overrides of each policy from `add_policy`."""
        super().__init__(config=config, **kwargs)
        if self.episode_runner:
            cast("SyncSampler", self.sampler)._env_runner = SamplerOutputIterator(self.episode_runner)
        for reader in get_readers(self):
            if isinstance(reader, DatasetReader) and reader._iter:
                reader._iter = CountingIterator(reader._iter)

    @property
    def episode_runner(self) -> EnvRunnerV2 | None:
        """The sampler's runner. None without an environment, and for a sampler without connectors."""
        return getattr(self.sampler, "_env_runner_obj", None)

    def add_policy(
        self, policy_id: str, policy_cls: type[Policy] | None = None, policy: Policy | None = None, **options: Any
    ) -> Policy:
        """Add a policy as RLlib does, and record what a restore needs to rebuild it."""
        added_policy = super().add_policy(policy_id, policy_cls, policy, **options)
        spec = self.policy_dict[policy_id]
        overrides = get_policy_overrides(spec.config, self.config)
        cls = unwrap_class(spec.policy_class)
        self.added_policy_specs[policy_id] = cls, spec.observation_space, spec.action_space, overrides
        return added_policy

    def get_state(self) -> dict[str, Any]:
        """Return RLlib's worker state without its side effects: swapping policies and clearing filter buffers."""
        policy_map = get_policy_map(self)
        swapped_out_stubs = {
            policy_id: types.SimpleNamespace(get_state=state.copy)
            for policy_id, state in fetch_swapped_out_states(self).items()
        }
        self.policy_map = policy_map.cache | swapped_out_stubs  # type: ignore[assignment]
        try:
            with preserve_filter_buffers(self):
                return dict(super().get_state())
        finally:
            self.policy_map = policy_map

    def _build_policy_map(self, *, policy_dict: dict[str, PolicySpec], **options: Any) -> None:
        specs = {policy_id: copy.copy(spec) for policy_id, spec in policy_dict.items()}
        for spec in specs.values():
            spec.policy_class = restorable_policy(get_tf_eager_cls_if_necessary(spec.policy_class, spec.config))
        if len({*self.policy_dict, *specs}) > self.config.policy_map_capacity:
            auto_init_ray()  # Swapping out a policy calls `ray.put`.
        super()._build_policy_map(policy_dict=specs, **options)


@functools.cache
def make_worker_class(configured_class: type | None) -> type[FullStateWorker]:
    """Return a subclass of both `FullStateWorker` and `configured_class`, the user's `env_runner_cls`.

    Raises:
        ConfigError: `configured_class` is neither None nor a subclass of `RolloutWorker`.
    """
    if configured_class is None:
        return FullStateWorker
    if not issubclass(configured_class, RolloutWorker):
        raise ConfigError(
            f"env_runner_cls must be a RolloutWorker on the Policy stack, but is {configured_class.__name__}."
        )
    bases = (FullStateWorker,) if configured_class is RolloutWorker else (configured_class, FullStateWorker)
    return type(configured_class.__name__, bases, {"configured_class": configured_class})
