"""Conditions on the metrics of a result that end a run. Metrics have their names in any Ray version."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from numbers import Real
from typing import Any

from rllib_restore_fix.errors import ConfigError
from rllib_restore_fix.serialization.nested import iter_leaves

ITERATION, STEPS, TIME = "training_iteration", "num_env_steps_sampled_lifetime", "time_total_s"
EPISODES, MEAN_RETURN = "num_episodes_lifetime", "env_runners/episode_return_mean"
EVALUATION_PREFIX = "evaluation/"
_AGENT_STEPS = "num_agent_steps_sampled_lifetime"
_TRAINED_STEPS = ("learners/__all_modules__/num_env_steps_trained_lifetime", "num_env_steps_trained_lifetime")
_COUNTER_NAMES = {
    **dict.fromkeys(
        ("timesteps_total", "num_env_steps_sampled", "info/num_steps_sampled", f"env_runners/{STEPS}"), STEPS
    ),
    **dict.fromkeys(("agent_timesteps_total", "num_agent_steps_sampled", f"env_runners/{_AGENT_STEPS}"), _AGENT_STEPS),
    **dict.fromkeys(("episodes_total", f"env_runners/{EPISODES}"), EPISODES),
    **dict.fromkeys(("info/num_steps_trained", "num_env_steps_trained", _TRAINED_STEPS[0]), _TRAINED_STEPS[1]),
}
_RUNNER_METRIC = re.compile(
    r"(?:sampler_results|env_runner_results|env_runners)/(.+)|"
    r"((?:episode_(?:reward|return|len)_\w+|(?:policy_reward_\w+|custom_metrics)/.+))"
)
_EPISODE_METRICS = [
    f"{prefix}env_runners/episode_{quantity}_{reduction}"
    for prefix in ("", EVALUATION_PREFIX)
    for quantity in ("return", "len")
    for reduction in ("mean", "min", "max")
]
_COMMON_NAMES = [
    *(ITERATION, STEPS, TIME, *_COUNTER_NAMES, *_COUNTER_NAMES.values(), *_EPISODE_METRICS),
    *(prefix + name for prefix in ("", "sampler_results/") for name in ("episode_reward_mean", "episode_return_mean")),
]
_TYPO_SIMILARITY = 0.93


def flatten_result(result: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values of `result`, other than its config, under keys such as "env_runners/episode_return_mean"."""
    metrics = {key: value for key, value in result.items() if key != "config"}
    leaves = iter_leaves(metrics, lambda value: value.items() if isinstance(value, Mapping) else None)
    return {"/".join(map(str, path)): value for path, value in leaves}


def normalize_metric_name(name: str) -> str:
    """Return the newest Ray's name of the metric `name`."""
    prefix = EVALUATION_PREFIX if name.startswith(EVALUATION_PREFIX) else ""
    name = name.removeprefix(prefix)
    if name in _COUNTER_NAMES:
        return prefix + _COUNTER_NAMES[name]
    if match := _RUNNER_METRIC.fullmatch(name):
        name = re.sub(r"^episode_reward_", "episode_return_", match[1] or match[2]).removeprefix("custom_metrics/")
        name = "env_runners/" + re.sub(r"^policy_reward_mean/", "module_episode_returns_mean/", name)
    return prefix + name


def is_common_metric(name: str) -> bool:
    """Return whether `name` is one of RLlib's counters or episode statistics."""
    return normalize_metric_name(name) in _COMMON_NAMES


def validate_metric_name(name: str) -> None:
    """Raise `ConfigError` if `name` is a common metric's with a typo. Other names are known only during training."""
    matches = [] if is_common_metric(name) else get_close_matches(name, _COMMON_NAMES, 1, _TYPO_SIMILARITY)
    # A custom metric may extend a common name, and the counters of trained steps have many similar names.
    if matches and not name.startswith(f"{matches[0]}_") and "trained" not in name:
        raise ConfigError(f"RLlib reports no metric {name!r}. Did you mean {matches[0]!r}?")


class Metrics:
    """The numbers in one result, under the names of any Ray version."""

    def __init__(self, result: Mapping[str, Any]) -> None:
        numbers = ((name, _convert_to_number(value)) for name, value in flatten_result(result).items())
        self.values = {name: number for name, number in numbers if number is not None}
        self._normalized = {normalize_metric_name(name): number for name, number in self.values.items()}

    def get_value(self, name: str) -> float | None:
        """Return the metric `name`, or None if it is absent or NaN."""
        normalized_name = normalize_metric_name(name)
        value = self.values.get(name, self._normalized.get(normalized_name))
        if normalized_name == STEPS and not value:
            return self._normalized.get(_TRAINED_STEPS[1], value)  # An offline algorithm samples nothing.
        if normalized_name == _AGENT_STEPS and value is None:
            counts = [
                count for key, count in self._normalized.items() if key.startswith(f"env_runners/{_AGENT_STEPS}/")
            ]
            return sum(counts) if counts else None
        return value

    def get_mean_return(self) -> float | None:
        """Return the mean return of the training episodes, or else that of the evaluation episodes."""
        value = self.get_value(MEAN_RETURN)
        return self.get_value(EVALUATION_PREFIX + MEAN_RETURN) if value is None else value


def _convert_to_number(value: Any) -> float | None:
    is_scalar = isinstance(value, Real) or getattr(value, "shape", None) == ()
    try:
        return float(value) if is_scalar and not math.isnan(value) else None
    except (TypeError, ValueError, OverflowError):
        return None


@dataclass(frozen=True)
class StopCondition:
    """Is met once `metric` is at least `threshold`, or at most that if `is_upper_bound` is true."""

    metric: str
    threshold: float
    is_upper_bound: bool = False

    def __str__(self) -> str:
        return f"{self.metric} {'<=' if self.is_upper_bound else '>='} {self.threshold:.15g}"

    def is_met(self, metrics: Metrics) -> bool:
        """Return whether the result with `metrics` ends the run."""
        value = metrics.get_value(self.metric)
        return value is not None and (value <= self.threshold if self.is_upper_bound else value >= self.threshold)


def make_stop_condition(metric: str, threshold: Any, is_upper_bound: bool = False) -> StopCondition:
    """Return the condition for a user's values. Raises `ConfigError` if one is invalid."""
    validate_metric_name(metric)
    try:
        number = math.nan if isinstance(threshold, bool) else float(threshold)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if math.isnan(number):
        raise ConfigError(f"The stop condition {metric} needs a number, but has {threshold!r}.")
    return StopCondition(metric, number, is_upper_bound)


def merge_stop_conditions(conditions: Iterable[StopCondition]) -> list[StopCondition]:
    """Return the last of the `conditions` for each metric and direction, unless its threshold is infinite."""
    latest = {(normalize_metric_name(each.metric), each.is_upper_bound): each for each in conditions}
    return [condition for condition in latest.values() if math.isfinite(condition.threshold)]
