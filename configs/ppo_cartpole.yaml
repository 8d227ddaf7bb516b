algorithm: PPO
env: CartPole-v1
seed: 0
num_env_runners: 0
lr: 3e-4
train_batch_size_per_learner: 1000
num_epochs: 6
vf_loss_coeff: 0.01
model_config:
  fcnet_hiddens: [32]
