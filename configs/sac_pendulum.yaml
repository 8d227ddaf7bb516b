# Learns the swing-up within about 20 iterations.
algorithm: SAC
env: Pendulum-v1
seed: 0

# Iterations are counted in steps, not seconds, so that a seeded run is deterministic.
min_time_s_per_iteration: 0
min_sample_timesteps_per_iteration: 200

actor_lr: 3e-3
critic_lr: 3e-3
alpha_lr: 3e-3
tau: 0.02
gamma: 0.98
train_batch_size_per_learner: 64
num_steps_sampled_before_learning_starts: 400
rollout_fragment_length: 2
model_config:
  fcnet_hiddens: [64, 64]
  fcnet_activation: relu
  fusionnet_hiddens: [64]
replay_buffer_config:
  capacity: 100000
