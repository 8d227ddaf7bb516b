"""Explains why two uninterrupted runs of one config differ."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rllib_restore_fix.audit.graph import find_differences
from rllib_restore_fix.compat.config_view import ConfigView

if TYPE_CHECKING:
    from ray.rllib.algorithms.algorithm import Algorithm
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

    from rllib_restore_fix.audit.subprocess_main import RunResult

_MAX_LISTED_ATTRIBUTES = 5


def find_config_causes(algorithm_class: type[Algorithm], config: AlgorithmConfig, is_stock: bool) -> list[str]:
    """Return a description of each known source of nondeterminism in `config`."""
    view = ConfigView(config)
    base_names = {base.__name__.upper() for base in algorithm_class.__mro__}
    has_episode_buffer = not view.is_policy_stack and bool(base_names & {"DQN", "DREAMERV3"}) and not view.is_offline
    reads_in_parallel = view.is_offline and (
        config.map_batches_kwargs.get("concurrency") != 1 or config.iter_batches_kwargs.get("prefetch_batches") != 1
    )
    causes = []
    if config.seed is None:
        causes.append("there is no seed: set `seed`")
    if config.min_time_s_per_iteration:
        causes.append("iterations are timed: set `min_time_s_per_iteration` to 0")
    if is_stock and has_episode_buffer:
        causes.append("stock RLlib does not seed its replay buffer")
    if "IMPALA" in base_names:
        causes.append("IMPALA and APPO learn on a thread that races with sampling")
    if config.evaluation_duration == "auto":
        causes.append('evaluation runs as long as training does: set `evaluation_duration` to a number, not "auto"')
    if reads_in_parallel:
        causes.append(
            "offline data is read in parallel: set `map_batches_kwargs.concurrency` and "
            "`iter_batches_kwargs.prefetch_batches` to 1"
        )
    if view.num_gpus_per_learner:
        causes.append("some GPU kernels are nondeterministic: call torch.use_deterministic_algorithms(True)")
    if config.framework_str != "torch":
        causes.append("TensorFlow sums in an order that differs between processes")
    return causes


def infer_causes_from_runs(saving_run: RunResult, uninterrupted_run: RunResult, control_run: RunResult) -> list[str]:
    """Return why `saving_run` and `uninterrupted_run` differ.

    `control_run` has the hash seed of `saving_run` and, like `uninterrupted_run`, does not save.
    """
    if control_run.iterations == saving_run.iterations:
        return ["the order of agents or policies follows their names' hashes: set PYTHONHASHSEED=0"]
    if control_run.iterations == uninterrupted_run.iterations:
        return ["saving changes the run: look for side effects in your checkpoint_state() and get_state()"]
    differences = find_differences(uninterrupted_run.graph, control_run.graph)
    attributes = list(dict.fromkeys(str(difference.parent) for difference in differences if difference.parent))
    cause = "some code reads the clock, or uses a random generator that `seed` does not control"
    if attributes:
        cause += f". These attributes differ: {', '.join(attributes[:_MAX_LISTED_ATTRIBUTES])}"
    return [cause]
