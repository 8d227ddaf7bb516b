"""The attributes that RLlib's objects must have for their state to be saved.

Many parts skip an absent attribute, because not every algorithm has each one. If Ray renamed an attribute, checkpoints
would silently lack its state.
"""

from collections.abc import Iterable, Iterator

_RUNNER_ATTRIBUTES = (
    "_ongoing_episodes|_episodes|_episode _ongoing_episodes_for_metrics _done_episodes_for_metrics _needs_initial_reset"
)
_CONNECTOR_RUNNER_ATTRIBUTES = f"{_RUNNER_ATTRIBUTES} _cached_to_module _env_to_module _module_to_env _weights_seq_no"
# Maps the name of an RLlib class to the attributes that its instances have once the algorithm is built.
# "|" separates the names that different Ray versions have for one attribute.
REQUIRED_ATTRIBUTES = {
    "Algorithm": "_iteration _time_total _last_result _counters",
    # The Learner stack.
    "TorchLearner": (
        "_named_optimizers _module_optimizers _optimizer_lr_schedules _lr_schedulers _lr_scheduler_classes "
        "_grad_scalers _learner_connector _weights_seq_no"
    ),
    "PPOLearner": "curr_kl_coeffs_per_module entropy_coeff_schedulers_per_module",
    "SACLearner": "curr_log_alpha target_entropy",
    "IMPALALearner": "_learner_thread _learner_thread_in_queue entropy_coeff_schedulers_per_module",
    "APPOLearner": "curr_kl_coeffs_per_module",
    "MARWILLearner": "moving_avg_sqd_adv_norms_per_module",
    "SingleAgentEnvRunner": _CONNECTOR_RUNNER_ATTRIBUTES,
    "MultiAgentEnvRunner": _CONNECTOR_RUNNER_ATTRIBUTES,
    "MeanStdFilter": "_filters|running_stats",
    "EpisodeReplayBuffer": "episodes rng _indices _num_episodes_evicted",
    "PrioritizedEpisodeReplayBuffer": "_sum_segment _min_segment _free_nodes _tree_idx_to_sample_idx",
    # The Policy stack.
    "RolloutWorker": "global_vars weights_seq_no filters async_env sampler",
    "EnvRunnerV2": "_active_episodes _batch_builders",
    "VectorEnvWrapper": "new_obs cur_rewards cur_terminateds cur_truncateds first_reset_done",
    "TorchPolicyV2": "_optimizers global_timestep num_grad_updates",
    "TargetNetworkMixin": "target_model",
    "LearningRateSchedule": "cur_lr|_lr_schedule",
    "KLCoeffMixin": "kl_coeff",
    "ViewRequirementAgentConnector": "agent_collectors",
    "EpsilonGreedy": "last_timestep",
    "PrioritizedReplayBuffer": "_storage _next_idx _it_sum|replay_buffers _it_min|replay_buffers",
    # Both.
    "IMPALA": "data_to_place_on_learner",
    # The TensorFlow DreamerV3.
    "TfLearner": "_named_optimizers",
    "DreamerV3EnvRunner": _RUNNER_ATTRIBUTES,
}


def iter_missing_attributes(objects: Iterable[object]) -> Iterator[str]:
    """Yield `Class.attribute` for each required attribute that one of `objects` lacks."""
    for obj in objects:
        for cls in type(obj).__mro__:
            required = REQUIRED_ATTRIBUTES.get(cls.__name__, "") if cls.__module__.startswith("ray.") else ""
            for names in (entry.split("|") for entry in required.split()):
                if not any(hasattr(obj, name) for name in names):
                    yield f"{cls.__name__}.{names[0]}"
