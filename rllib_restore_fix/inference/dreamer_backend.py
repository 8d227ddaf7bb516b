"""Inference with the TensorFlow module of DreamerV3 up to Ray 2.48."""

from collections.abc import Hashable
from typing import Any

import gymnasium as gym
import numpy as np
from ray.rllib.core.rl_module.rl_module import RLModule
from ray.rllib.policy.sample_batch import SampleBatch

from rllib_restore_fix.config.tensorflow import prepare_tensorflow
from rllib_restore_fix.inference.source import PolicySource
from rllib_restore_fix.state.policy_stack.values import tf
from rllib_restore_fix.storage.rllib_paths import MODULES_DIRECTORY, TF_LEARNER_DIRECTORY


class DreamerBackend:
    """An `InferenceBackend` that calls the module with the same inputs as DreamerV3's runner does."""

    def __init__(self, source: PolicySource, policy_id: str, agent_id: Hashable | None) -> None:
        prepare_tensorflow({"framework": "tf2"})
        is_checkpointable = hasattr(RLModule, "save_to_path")
        modules_directory = MODULES_DIRECTORY if is_checkpointable else f"{TF_LEARNER_DIRECTORY}/module_state"
        self.module: Any = RLModule.from_checkpoint(f"{source.directory}/{modules_directory}/{policy_id}")
        self.observation_space, self.action_space = source.get_spaces(policy_id)
        self._initial_state = {name: state.numpy()[0] for name, state in self.module.get_initial_state().items()}
        self.outputs: dict[int, dict[str, Any]] = {}
        self._states: dict[int, dict[str, np.ndarray]] = {}

    def reset(self, index: int) -> None:
        """Discard the state of the episode `index`."""
        self._states.pop(index, None)

    def step(self, observations: list[Any], rewards: list[float], explore: bool) -> list[Any]:
        """Advance each episode by one step, and return its next action."""
        rows = range(len(observations))
        states = [self._states.get(row, self._initial_state) for row in rows]
        batch = {
            "state_in": {name: tf.stack([state[name] for state in states]) for name in self._initial_state},
            SampleBatch.OBS: tf.stack(observations),
            "is_first": tf.constant([float(row not in self._states) for row in rows], tf.float64),
        }
        forward = self.module.forward_exploration if explore else self.module.forward_inference
        outputs = forward(batch)
        self._states = {row: {name: state.numpy()[row] for name, state in outputs["state_out"].items()} for row in rows}
        actions = outputs[SampleBatch.ACTIONS].numpy()
        return list(actions.argmax(-1) if isinstance(self.action_space, gym.spaces.Discrete) else actions)
