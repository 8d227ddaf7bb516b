"""User code that `tests/fixtures/ray-2.60.tar.xz` refers to by name. Neither the module nor its names may change."""

from ray.rllib.algorithms.callbacks import DefaultCallbacks


class StepCounter(DefaultCallbacks):
    step_count = 0

    def on_episode_step(self, **kwargs):
        self.step_count += 1


def map_agent_to_module(agent, episode, **kwargs):
    return f"p{agent}"
