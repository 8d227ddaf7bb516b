algorithm: DQN
env: CartPole-v1
seed: 0
min_sample_timesteps_per_iteration: 200
lr: 5e-4
n_step: 3
epsilon: [[0, 1.0], [5000, 0.02]]
num_steps_sampled_before_learning_starts: 300
target_network_update_freq: 200
model_config:
  fcnet_hiddens: [64]
