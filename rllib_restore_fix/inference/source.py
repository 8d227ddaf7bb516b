"""Provides a policy's classes and config: from the checkpoint's pickles if they load here, or else from its record."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rllib_restore_fix.checkpointing import stock
from rllib_restore_fix.checkpointing.open import has_loadable_pickles, read_origin
from rllib_restore_fix.errors import ConfigError
from rllib_restore_fix.formats import layouts
from rllib_restore_fix.formats.discovery import find_checkpoint, list_policy_files, verify_policy_files
from rllib_restore_fix.formats.records import CheckpointRecord
from rllib_restore_fix.redaction import find_redacted_keys
from rllib_restore_fix.transfer.matching import match_weights
from rllib_restore_fix.transfer.model_settings import require_same_activations
from rllib_restore_fix.transfer.spaces import build_space
from rllib_restore_fix.upgrade.translation import SUCCESSORS, Translation, translate_config

if TYPE_CHECKING:
    import gymnasium as gym
    from fsspec import AbstractFileSystem
    from pyarrow.fs import FileSystem

    from rllib_restore_fix.checkpointing.open import CheckpointPath
    from rllib_restore_fix.formats.discovery import VerifiedCheckpoint
    from rllib_restore_fix.transfer.networks import Network

_SPACE_KEYS = ("observation_space", "action_space")
_INFERENCE_SETTINGS = ("model", "_model_config", "policy_model_config", "q_model_config", "exploration_config")


@dataclass
class PolicySource:
    """An open checkpoint from which policies are built for inference."""

    record: CheckpointRecord
    directory: Path | None
    """A local directory with the checkpoint's files, if policies are built from its pickles and not from `record`."""
    overrides: dict[str, Any]

    @property
    def stack(self) -> str | None:
        """The API stack's name, if `directory` is set and contains an algorithm's checkpoint."""
        is_algorithm = self.record.layout in (layouts.LEARNER_ALGORITHM, layouts.POLICY_ALGORITHM)
        return stock.detect_stack_name(self.directory) if self.directory and is_algorithm else None

    @property
    def config_overrides(self) -> dict[str, Any]:
        """The overrides other than the spaces."""
        return {key: value for key, value in self.overrides.items() if key not in _SPACE_KEYS}

    def get_spaces(self, policy_id: str) -> tuple[gym.Space[Any], gym.Space[Any]]:
        """Return the observation space and action space of `policy_id`, from the overrides or else the record.

        Raises:
            ConfigError: Neither has one of the spaces.
        """
        policy = self.record.policies[policy_id]
        observation_space = self.overrides.get("observation_space") or build_space(policy.observation_space)
        action_space = self.overrides.get("action_space") or build_space(policy.action_space)
        if observation_space is None or action_space is None:
            raise ConfigError(
                f"{self.record.path} does not contain its spaces. Specify them, as in "
                'overrides={"observation_space": ..., "action_space": ...}.'
            )
        return observation_space, action_space

    def translate_config(self, policy_id: str) -> Translation:
        """Return an algorithm class and a config of the installed Ray for `policy_id` alone.

        Raises:
            ConfigError: The policy needs a connector that cannot be rebuilt or a setting that an export stores in
                redacted form, or an override is invalid.
        """
        self.record.require_inference_state(policy_id)
        record = dataclasses.replace(self.record, policies={policy_id: self.record.policies[policy_id]})
        record.algorithm = SUCCESSORS.get(record.algorithm or "", record.algorithm) or _infer_algorithm_name(record)
        translation = translate_config(record, self.config_overrides)
        if "connectors" in translation.dropped:
            raise ConfigError(
                f"{record.path} uses the connectors {translation.dropped['connectors']}, which only the Ray version "
                "that wrote it can load."
            )
        settings = {name.lstrip("_"): getattr(translation.config, name, None) for name in _INFERENCE_SETTINGS}
        if record.layout == layouts.SAFETENSORS and (keys := find_redacted_keys(settings)):
            items = ", ".join(f'"{key}": ...' for key in keys)
            raise ConfigError(
                f"{record.path} stores {', '.join(keys)} in redacted form. Pass each value as an override, as in "
                f"overrides={{{items}}} or --set {keys[0]}=..."
            )
        return translation

    def load_weights(self, network: Network, policy_id: str, settings: Mapping[str, Any]) -> None:
        """Copy the recorded weights of `policy_id` into `network`, which was built from `settings`.

        Raises:
            ConfigError: The weights or the activation functions do not match.
        """
        saved, label = self.record.policies[policy_id], self.describe_policy(policy_id)
        description = network.describe()
        network.set_weights(network.to_portable_keys(match_weights(saved, description, label).weights))
        require_same_activations(saved, description.weight_format, settings, label)

    def describe_policy(self, policy_id: str) -> str:
        """Return the subject of an error message about `policy_id`."""
        return f"The policy {policy_id!r} of {self.record.path}"


@contextlib.contextmanager
def open_policy_source(
    path: CheckpointPath | VerifiedCheckpoint,
    filesystem: FileSystem | AbstractFileSystem | None,
    overrides: Mapping[str, Any] | None,
) -> Iterator[PolicySource]:
    """Verify the checkpoint at `path`, and yield a `PolicySource` that is valid inside the block.

    See `load_policy` for the arguments and errors.
    """
    if not isinstance(overrides, Mapping | None):
        # Only the type is shown, because secrets can be recognized only by their keys in a mapping.
        raise ConfigError(f"overrides must be a dict here, but has type {type(overrides).__name__}.")
    checkpoint = find_checkpoint(path, filesystem, verify_policy_files)
    source = PolicySource(checkpoint.record, None, dict(overrides or {}))
    origin = read_origin(checkpoint)
    # An overridden setting may be the one that cannot be unpickled, or may change the type of the networks.
    if source.config_overrides or origin.has_other_python or not has_loadable_pickles(checkpoint, origin):
        yield source
        return
    with checkpoint.open_local_directory(list_policy_files(checkpoint)) as source.directory:
        yield source


def _infer_algorithm_name(record: CheckpointRecord) -> str:
    """Return an algorithm that has the networks of an export, which does not record its algorithm."""
    names = [name for policy in record.policies.values() for name in policy.weights]
    if any(name.startswith(("log_alpha", "pi_encoder")) for name in names):
        return "SAC"
    # All algorithms without a replay buffer have PPO's networks.
    return "DQN" if any(name.startswith(("advantage_module", "hidden_", "af.")) for name in names) else "PPO"
