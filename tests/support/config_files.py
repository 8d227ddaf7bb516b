"""YAML configs for the command line tests."""

SMALL_SAC = """\
algorithm: SAC
env: Pendulum-v1
seed: 3
actor_lr: 3e-4
num_workers: 0
min_time_s_per_iteration: 0
min_sample_timesteps_per_iteration: 24
train_batch_size_per_learner: 8
num_steps_sampled_before_learning_starts: 20
replay_buffer_config.capacity: 1e3
model_config: {fcnet_hiddens: [16], fusionnet_hiddens: [16]}
"""

# RLlib's layout, with the names of Ray 1.
OLD_SAC_EXPERIMENT = """\
swing-up:
    env: Pendulum-v0
    run: SAC
    checkpoint_freq: 2
    stop:
        episode_reward_mean: -0.5
        timesteps_total: 72
    config:
        seed: 3
        horizon: 12
        no_done_at_end: True
        Q_model:
            fcnet_hiddens: [16]
        policy_model:
            fcnet_hiddens: [8]
        n_step: 2
        rollout_fragment_length: 1
        prioritized_replay: False
        buffer_size: 1000
        train_batch_size: 8
        min_iter_time_s: 0
        timesteps_per_iteration: 24
        learning_starts: 20
        optimization:
            actor_learning_rate: 3e-4
        num_workers: 0
"""

PPO_SCRIPT = """\
import gymnasium as gym
from ray import tune
from ray.rllib.algorithms.ppo import PPOConfig

tune.register_env("short-cartpole", lambda env_config: gym.make("CartPole-v1", max_episode_steps=5))
config = (
    PPOConfig()
    .environment("short-cartpole")
    .env_runners(num_env_runners=0)
    .training(lr=0.001, train_batch_size_per_learner=32, minibatch_size=32, num_epochs=1)
    .rl_module(model_config={"fcnet_hiddens": [8]})
    .debugging(seed=1)
)
stop = {"training_iteration": 2}

if __name__ == "__main__":
    raise SystemExit("The main block has run.")
"""
