"""Selects one experiment of a YAML file, and parses the keys beside its settings, which are Tune's."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rllib_restore_fix.errors import ConfigError, format_suggestion
from rllib_restore_fix.manager.stop_conditions import (
    StopCondition,
    flatten_result,
    make_stop_condition,
    validate_metric_name,
)

ALGORITHM_KEYS = ("algorithm", "run")
_CHECKPOINT_KEYS = {
    "checkpoint_freq": "checkpoint_frequency",
    "keep_checkpoints_num": "num_to_keep",
    "checkpoint_score_attr": "checkpoint_score_attribute",
    "checkpoint_at_end": "checkpoint_at_end",
}
_CHECKPOINT_CONFIG_KEYS = (*_CHECKPOINT_KEYS.values(), "checkpoint_score_order")
_DIRECTORY_KEYS = ("local_dir", "storage_path", "upload_dir")
_UNUSED_KEYS = (
    "export_formats", "frameworks", "log_to_file", "loggers", "name", "pass_criteria", "resources_per_trial",
    "sync_config", "sync_to_driver", "trial_resources", "verbose",
)  # fmt: skip
RUN_KEYS = (
    "stop", "num_samples", "repeat", "max_failures", "restore", "checkpoint_config", *_CHECKPOINT_KEYS,
    *_DIRECTORY_KEYS, *_UNUSED_KEYS,
)  # fmt: skip
"""The keys of an experiment that are not settings of its algorithm."""


@dataclass
class RunOptions:
    """What a file says about running its experiment."""

    stop_conditions: list[StopCondition] = field(default_factory=list)
    checkpoint_frequency: int | None = None
    num_to_keep: int | None = None
    metric: str | None = None
    mode: str | None = None
    sample_count: int = 1
    max_failures: int = 0
    notes: list[str] = field(default_factory=list)


def select_experiment(document: Mapping[Any, Any], name: str | None) -> tuple[str | None, dict[str, Any]]:
    """Return the name and the keys of the experiment `name`. A file without experiment names has one, named None.

    Raises:
        ConfigError: There is no such experiment, or `name` is None and there are several.
    """
    experiments = {str(key): value for key, value in document.items() if isinstance(value, Mapping)}
    if any(key in document and key not in experiments for key in ALGORITHM_KEYS):
        experiments = {}
    elif complete := {key: value for key, value in experiments.items() if value.keys() & set(ALGORITHM_KEYS)}:
        experiments = complete  # The others may be templates for YAML's merge key.
    elif len(experiments) < len(document) or not all(
        value.keys() & {"env", "config"} for value in experiments.values()
    ):
        experiments = {}
    if not experiments:
        if name is not None:
            raise ConfigError("it has no named experiments. Remove --experiment.")
        return None, dict(document)
    if name is None and len(experiments) == 1:
        name = next(iter(experiments))
    if name is None or name not in experiments:
        problem = "several experiments." if name is None else f"no experiment {name!r}."
        suggestion = format_suggestion(name, experiments) if name else ""
        raise ConfigError(f"it has {problem}{suggestion} Set --experiment to one of: {', '.join(experiments)}.")
    return name, dict(experiments[name])


def parse_run_options(entries: Mapping[str, Any]) -> RunOptions:
    """Parse `entries`, whose keys are among `RUN_KEYS`. Raises `ConfigError` if a value is invalid."""
    entries = {key: value for key, value in entries.items() if value is not None}
    if "restore" in entries:
        raise ConfigError(
            "`restore` is not supported, because a run resumes from its own directory. Remove it, and start the run "
            "from that checkpoint with `rllib-restore upgrade CHECKPOINT DIR/checkpoint_000000`."
        )
    for key in ("stop", "checkpoint_config"):
        if not isinstance(entries.get(key, {}), Mapping):
            raise ConfigError(f"{key} must be a mapping, but is {entries[key]!r}.")
    checkpoint_config = dict(entries.get("checkpoint_config", {}))
    for key in checkpoint_config.keys() - _CHECKPOINT_CONFIG_KEYS:
        raise ConfigError(f"checkpoint_config has no key {key!r}.{format_suggestion(key, _CHECKPOINT_CONFIG_KEYS)}")
    checkpoint_config |= {new: entries[old] for old, new in _CHECKPOINT_KEYS.items() if old in entries}
    options = RunOptions(
        [make_stop_condition(*item) for item in flatten_result(entries.get("stop", {})).items()],
        _parse_count(checkpoint_config, "checkpoint_frequency", 0),
        _parse_count(checkpoint_config, "num_to_keep", 1),
        sample_count=_parse_count(entries, "num_samples", 1) or _parse_count(entries, "repeat", 1) or 1,
        max_failures=_parse_count(entries, "max_failures", -1) or 0,
    )
    options.mode = checkpoint_config.get("checkpoint_score_order")
    if options.mode not in (None, "max", "min"):
        raise ConfigError(f"checkpoint_score_order must be max or min, but is {options.mode!r}.")
    if metric := str(checkpoint_config.get("checkpoint_score_attribute") or ""):
        options.metric = metric.removeprefix("min-")
        options.mode = "min" if metric.startswith("min-") else options.mode
        validate_metric_name(options.metric)
    if keys := [key for key in _DIRECTORY_KEYS if key in entries]:
        options.notes.append(f"--dir takes the place of {' and '.join(keys)}.")
    if keys := [key for key in _UNUSED_KEYS if key in entries]:
        options.notes.append(f"Ignored these keys of the experiment: {', '.join(keys)}.")
    return options


def _parse_count(entries: Mapping[str, Any], key: str, minimum: int) -> int | None:
    value = entries.get(key)
    if value is None:
        return None
    try:
        if not isinstance(value, bool) and float(value).is_integer() and float(value) >= minimum:
            return int(float(value))
    except (TypeError, ValueError, OverflowError):
        pass
    raise ConfigError(f"{key} must be an integer of at least {minimum}, but is {value!r}.")
