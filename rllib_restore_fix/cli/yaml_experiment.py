"""Builds the experiment of a YAML file, and selects its API stack. Import it after `require_supported_ray`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from rllib_restore_fix import compat
from rllib_restore_fix.algorithms import FullStateAlgorithm, restorable
from rllib_restore_fix.cli.experiment import ConfigBuilder, Experiment, build_experiment, prefix_errors
from rllib_restore_fix.cli.experiment_file import ALGORITHM_KEYS, RUN_KEYS, parse_run_options, select_experiment
from rllib_restore_fix.cli.user_code import add_import_paths
from rllib_restore_fix.compat.config_view import ConfigView
from rllib_restore_fix.config import stack_selection
from rllib_restore_fix.config.legacy_environment import needs_preprocessor
from rllib_restore_fix.config.legacy_settings import has_setting
from rllib_restore_fix.config.overrides import apply_overrides, resolve_algorithm_class
from rllib_restore_fix.console import suppress_log_warnings
from rllib_restore_fix.errors import ConfigError, format_suggestion
from rllib_restore_fix.serialization.nested import iter_leaves
from rllib_restore_fix.upgrade.translation import SUCCESSORS

if TYPE_CHECKING:
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

_SUCCESSORS = {name.lower(): successor for name, successor in SUCCESSORS.items()}


class _Candidate(NamedTuple):
    """One way to interpret the settings of a file."""

    is_learner_stack: bool | None
    """None is the algorithm's default."""
    accepts_old_settings: bool = True
    reason: str | None = None
    """Why the file is on the Policy stack, if it does not select that."""


def build_yaml_experiment(
    file: Path, document: dict[str, Any], name: str | None, overrides: dict[str, Any]
) -> Experiment:
    """Build the experiment `name` of `document`, which is the content of `file`. See `read_experiment`."""
    add_import_paths(file.resolve().parent)
    with prefix_errors(file):
        name, entries = select_experiment(document, name)
    overrides = dict(overrides)
    algorithm_class = _pop_algorithm_class(file, name, entries, overrides)
    default_config = algorithm_class.get_default_config()
    with prefix_errors(file):
        # A custom algorithm may have a setting with the name of one of Tune's keys.
        run_keys = [key for key in RUN_KEYS if key in entries and (name or not has_setting(default_config, key))]
        options = parse_run_options({key: entries.pop(key) for key in run_keys})
        nested_settings = entries.pop("config", None) or {}
        if not isinstance(nested_settings, Mapping):
            raise ConfigError("config must be a mapping of settings.")
        if name:
            _reject_misspelled_run_keys(entries, default_config)
        switches, layers = zip(*map(stack_selection.split_stack_switches, (entries, nested_settings)), strict=True)
        selection = stack_selection.split_stack_switches(overrides)[0] or switches[0] | switches[1]
        is_learner_stack = stack_selection.resolve_stack_switches(selection)
    policy_settings = [key for layer in layers for key in stack_selection.find_policy_stack_settings(layer)]
    if is_learner_stack and all(key.startswith("_") for key in selection):
        # Those switches added Learners to the Policy stack's runners, which read settings such as observation_filter.
        candidates = [_Candidate(True), _Candidate(False, reason="selects an experimental stack that is not available")]
    elif is_learner_stack is not None or ConfigView(default_config).is_policy_stack:
        candidates = [_Candidate(is_learner_stack)]
    else:
        candidates = _list_candidates(bool(name), policy_settings, (layers[0] | layers[1] | overrides).get("env"))
    # A file without a name that selects its stack was written for this package, and chose its framework on purpose.
    allows_torch, errors = bool(name) or is_learner_stack is None, {}
    for candidate in candidates:
        try:
            base_config = _switch_stack(default_config, candidate.is_learner_stack)
            builder = ConfigBuilder(file, base_config, bool(name), candidate.accepts_old_settings, allows_torch)
            if candidate.reason:
                builder.add_note(f"Using RLlib's Policy stack, because the file {candidate.reason}.")
            return build_experiment(algorithm_class, builder, list(layers), overrides, options)
        except ConfigError as error:
            if candidate.accepts_old_settings:
                errors[candidate.is_learner_stack] = error
    first_error = next(iter(errors.values()))
    if is_learner_stack and policy_settings and "Policy stack" in str(first_error):
        raise ConfigError(f"{first_error} Or pass --set {compat.STACK_SWITCHES[0]}=false.") from first_error
    # On the Learner stack, `model` is an alias.
    raise errors.get(None, first_error) if not name and policy_settings == ["model"] else first_error


def _pop_algorithm_class(
    file: Path, name: str | None, entries: dict[str, Any], overrides: dict[str, Any]
) -> type[FullStateAlgorithm]:
    """Remove the algorithm's name from `entries` and from `overrides`, and return its class."""
    names = [entries.pop(key) for key in ALGORITHM_KEYS if key in entries]
    names = [overrides.pop(key) for key in ALGORITHM_KEYS if key in overrides] or names
    if len(names) != 1:
        expected_key = "run" if name else "algorithm"
        misspelled_key = next((key for key in entries if format_suggestion(key, [expected_key])), None)
        hint = f" It has {misspelled_key!r}. Did you mean {expected_key!r}?" if misspelled_key else ""
        subject = file if name is None else f"{file}: the experiment {name!r}"
        raise ConfigError(f"{subject} needs one line such as `{expected_key}: SAC`.{hint}")
    if successor := _SUCCESSORS.get(str(names[0]).lower().replace("_", "")):
        raise ConfigError(
            f"{file}: RLlib has removed {names[0]}. The closest is {successor}: pass --set algorithm={successor}."
        )
    return cast("type[FullStateAlgorithm]", restorable(resolve_algorithm_class(names[0])))


def _reject_misspelled_run_keys(entries: Mapping[str, object], config: AlgorithmConfig) -> None:
    for key in entries:
        if not has_setting(config, str(key)) and (hint := format_suggestion(key, [*RUN_KEYS, "config"])):
            raise ConfigError(f"it has the unknown key {key!r}.{hint}")


def _list_candidates(is_named: bool, policy_settings: list[str], env: object) -> list[_Candidate]:
    """Return the interpretations of a file that selects no stack. The first that gives a valid config is used."""
    if policy_settings:
        reason = f"selects no stack and sets {', '.join(policy_settings)}"
        candidates = [_Candidate(False, reason=reason), _Candidate(None)]
        # A file without a name prefers the default stack, which has aliases for some of these settings.
        return candidates if is_named else [_Candidate(None, accepts_old_settings=False), *candidates]
    if not is_named:
        return [_Candidate(None)]
    if any(needs_preprocessor(env_id) for _, env_id in iter_leaves(env)):
        return [_Candidate(False, reason="has an environment that needs RLlib's preprocessors"), _Candidate(None)]
    return [_Candidate(None), _Candidate(False, reason="is not valid on the Learner stack")]


def _switch_stack(config: AlgorithmConfig, is_learner_stack: bool | None) -> AlgorithmConfig:
    if is_learner_stack is None:
        return config
    with suppress_log_warnings():
        return apply_overrides(config, {compat.STACK_SWITCHES[0]: is_learner_stack})[0]
