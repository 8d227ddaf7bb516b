"""Decides whether a runner resumes its open episodes or starts new ones."""

from ray.rllib.env.env_runner import EnvRunner

from rllib_restore_fix import compat
from rllib_restore_fix.state.core.part import RestoreContext


def has_env_changed(runner: EnvRunner, context: RestoreContext) -> bool:
    """Return whether the user changed a setting that defines the environment of `runner`."""
    keys = {"env", "env_config"}
    if compat.get_config(runner).in_evaluation:
        keys.add("evaluation_config")
    return bool(keys & context.changed_settings)


def get_episode_reset_reason(runner: EnvRunner, context: RestoreContext) -> str | None:
    """Return why `runner` must start new episodes, or None if the config and topology allow it to resume."""
    if has_env_changed(runner, context):
        return "the environment changed"
    if context.dropped_modules or "policy_mapping_fn" in context.changed_settings:
        return "the agents are mapped to other modules"
    if not context.is_same_worker:
        return "the number of runners or of their environments changed"
    return "the seed changed" if "seed" in context.changed_settings else None
