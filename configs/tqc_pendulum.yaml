algorithm: TQC
env: Pendulum-v1
seed: 0
min_time_s_per_iteration: 0
min_sample_timesteps_per_iteration: 100
train_batch_size_per_learner: 64
num_steps_sampled_before_learning_starts: 150
model_config:
  fcnet_hiddens: [64, 64]
replay_buffer_config:
  capacity: 100000
