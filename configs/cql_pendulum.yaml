algorithm: CQL
env: Pendulum-v1
seed: 0
lr: null  # CQL has actor_lr, critic_lr and alpha_lr instead.
input: data/pendulum_random.parquet
# One preprocessor and one prefetched batch keep the data in order, so that a seeded run is deterministic.
map_batches_kwargs: {concurrency: 1, num_cpus: 0}
iter_batches_kwargs: {prefetch_batches: 1}
train_batch_size_per_learner: 128
dataset_num_iters_per_learner: 5
min_time_s_per_iteration: 0
min_sample_timesteps_per_iteration: 0
min_train_timesteps_per_iteration: 0
evaluation_interval: 1
evaluation_duration: 1
model_config:
  fcnet_hiddens: [32]
