algorithm: APPO
env: CartPole-v1
seed: 0
num_env_runners: 0
num_learners: 0
min_time_s_per_iteration: 0
min_sample_timesteps_per_iteration: 1000
model_config:
  fcnet_hiddens: [32]
