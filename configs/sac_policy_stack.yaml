# RLlib's older Policy stack, which every supported Ray version has.
algorithm: SAC
env: Pendulum-v1
seed: 0
framework: torch
enable_rl_module_and_learner: false
enable_env_runner_and_connector_v2: false

min_time_s_per_iteration: 0
min_sample_timesteps_per_iteration: 100
num_steps_sampled_before_learning_starts: 100
train_batch_size: 64
lr: 1e-3
q_model_config: {fcnet_hiddens: [64, 64]}
policy_model_config: {fcnet_hiddens: [64, 64]}
replay_buffer_config:
  type: MultiAgentPrioritizedReplayBuffer
  capacity: 100000
