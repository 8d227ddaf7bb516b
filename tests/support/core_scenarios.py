"""The scenarios of the core set, named "STACK-ALGORITHM". They take as few steps as possible."""

from support import policy_scenarios
from support.installed import HAS_TENSORFLOW_DREAMER, IS_OLD_RAY

SAC_STEPS_PER_ITERATION = 3
SAC_SETTINGS = {
    "min_sample_timesteps_per_iteration": SAC_STEPS_PER_ITERATION,
    "num_steps_sampled_before_learning_starts": 4,
    "target_network_update_freq": 2,
}
SCENARIOS = {
    "policy-sac": lambda: policy_scenarios.make_sac_config(**SAC_SETTINGS),
    "policy-ppo": lambda: policy_scenarios.make_ppo_config(
        observation_filter="MeanStdFilter", train_batch_size=20, minibatch_size=20, **policy_scenarios.SCHEDULES
    ),
}
if not IS_OLD_RAY:
    from support import scenarios

    SCENARIOS["learner-sac"] = lambda: (
        scenarios.make_sac_config().update_from_dict(SAC_SETTINGS).env_runners(rollout_fragment_length=3)
    )
    SCENARIOS["learner-ppo"] = lambda: scenarios.LOCAL["ppo_schedules_filter"]().training(
        train_batch_size_per_learner=20, minibatch_size=20
    )
if not HAS_TENSORFLOW_DREAMER:
    SCENARIOS["learner-dreamerv3"] = lambda: scenarios.make_dreamer_config().training(
        training_ratio=2, batch_length_T=4, horizon_H=2
    )
