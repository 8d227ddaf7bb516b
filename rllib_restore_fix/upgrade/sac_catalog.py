"""The critic architecture that SAC has on the Policy stack and in earlier RLModules.

Upgraded checkpoints contain pickled references to `JointCriticCatalog`, so it must keep its name and its module.
"""

import dataclasses
from typing import Any

import torch
from ray.rllib.algorithms.sac.sac_catalog import SACCatalog
from ray.rllib.core.columns import Columns
from ray.rllib.core.models.base import Encoder
from ray.rllib.core.models.torch.encoder import TorchMLPEncoder


class _JointEncoder(TorchMLPEncoder):
    def _forward(self, inputs: dict[str, torch.Tensor], **kwargs: object) -> dict[str, Any]:  # type: ignore[override]
        joint_input = torch.cat([inputs[Columns.OBS], inputs[Columns.ACTIONS]], dim=-1)
        return super()._forward({Columns.OBS: joint_input}, **kwargs)


class JointCriticCatalog(SACCatalog):
    """Builds a critic with one MLP for the concatenated observation and action. RLlib's has an MLP for each."""

    def _build_qf_encoder_continuous(self, framework: str) -> Encoder:
        input_size = self.observation_space.shape[0] + self.action_space.shape[0]  # type: ignore[index]
        return _JointEncoder(dataclasses.replace(self._encoder_config, input_dims=(input_size,)))
