"""Policy-stack configs with classes written as users write them, none of which knows about checkpoints."""

import torch
from ray.rllib.algorithms.callbacks import DefaultCallbacks
from ray.rllib.algorithms.ppo.ppo_torch_policy import PPOTorchPolicy
from ray.rllib.models.torch.fcnet import FullyConnectedNetwork
from ray.rllib.policy.policy import PolicySpec

from support.policy_scenarios import SMALL, make_dqn_config, make_ppo_config
from support.user_envs import Duel, Inventory


class NoisyModel(FullyConnectedNetwork):
    scale = 1.0

    def forward(self, input_dict, state, seq_lens):
        self.scale *= 0.995
        logits, state = super().forward(input_dict, state, seq_lens)
        return logits * self.scale, state


class CuriousPolicy(PPOTorchPolicy):
    """Adds the error of a predictor, which it trains with its own optimizer, to the rewards."""

    def __init__(self, observation_space, action_space, config):
        self.predictor, self.target = torch.nn.Linear(3, 1), torch.nn.Linear(3, 1)
        self.predictor_optimizer = torch.optim.Adam(self.predictor.parameters(), lr=0.01)
        super().__init__(observation_space, action_space, config)

    def postprocess_trajectory(self, sample_batch, other_agent_batches=None, episode=None):
        observations = torch.as_tensor(sample_batch["obs"])
        with torch.enable_grad():
            error = (self.predictor(observations) - self.target(observations).detach()).square().mean()
            self.predictor_optimizer.zero_grad()
            error.backward()
        self.predictor_optimizer.step()
        sample_batch["rewards"] = sample_batch["rewards"] + error.item()
        return super().postprocess_trajectory(sample_batch, other_agent_batches, episode)


class RewardShaping(DefaultCallbacks):
    trajectory_count = 0

    def on_postprocess_trajectory(self, *, postprocessed_batch, **kwargs):
        self.trajectory_count += 1
        postprocessed_batch["advantages"][0] += self.trajectory_count


def map_agent_to_main(agent, episode=None, worker=None, **kwargs):
    return "main"


def make_custom_classes_config(**settings):
    config = make_ppo_config(env=Inventory, model=SMALL | {"custom_model": NoisyModel}, **settings)
    return config.callbacks(RewardShaping).multi_agent(policies={"default_policy": PolicySpec(CuriousPolicy)})


SCENARIOS = {
    "policy_custom_classes": make_custom_classes_config,
    "policy_custom_classes_remote": lambda: make_custom_classes_config(num_env_runners=1),
    "policy_multi_agent_env": lambda: make_dqn_config(env=Duel).multi_agent(
        policies=["main"], policy_mapping_fn=map_agent_to_main
    ),
}
