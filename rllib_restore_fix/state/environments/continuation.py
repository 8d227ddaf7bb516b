"""Restores a runner's environments, and decides whether its open episodes resume. Shared by all API stacks."""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING

from rllib_restore_fix.state.environments.restore import get_episode_reset_reason, has_env_changed
from rllib_restore_fix.state.environments.snapshot import apply_env, get_unresumable_reason, transfer_persistent_state

if TYPE_CHECKING:
    from collections.abc import Sequence

    from ray.rllib.env.env_runner import EnvRunner

    from rllib_restore_fix.state.core.part import RestoreContext
    from rllib_restore_fix.state.environments.snapshot import Environment, EnvSnapshot


class Continuation(enum.Enum):
    """What a runner must do with its episodes after `restore_envs`."""

    RESUME = enum.auto()
    """Continue the saved episodes."""
    RESTART = enum.auto()
    """Start new episodes without a seed, so that the reset uses the restored generators."""
    RESTART_WITH_NEW_SEED = enum.auto()
    """Start new episodes. The generators were not restored, because the config or the topology changed."""


def check_envs(
    runner: EnvRunner,
    envs: Sequence[Environment],
    snapshots: Sequence[EnvSnapshot],
    context: RestoreContext,
    sampler_reason: str | None = None,
) -> None:
    """Record a loss in `context` if the saved episodes cannot resume. The arguments are those of `restore_envs`."""
    reason = get_episode_reset_reason(runner, context) or _find_unresumable_reason(envs, snapshots) or sampler_reason
    if reason:
        context.record_loss("env", f"new episodes start, because {reason}")


def restore_envs(
    runner: EnvRunner,
    envs: Sequence[Environment],
    snapshots: Sequence[EnvSnapshot],
    context: RestoreContext,
    sampler_reason: str | None = None,
) -> Continuation:
    """Apply as much of `snapshots` to `envs` as the current config allows.

    Args:
        runner: The runner that samples from `envs`. It is not modified.
        envs: Its environments.
        snapshots: The result of `capture_env` for each saved environment.
        context: Provides the changed settings and receives the losses.
        sampler_reason: Why the runner's sampler cannot resume episodes, or None if it can.

    Returns:
        What the caller must do with the runner's episodes.
    """
    if get_episode_reset_reason(runner, context):
        is_same_env = not has_env_changed(runner, context)
        for index, env in enumerate(envs):
            transfer_persistent_state(env, snapshots[index % len(snapshots)], user_state=is_same_env)
        return Continuation.RESTART_WITH_NEW_SEED
    is_resumable = not (_find_unresumable_reason(envs, snapshots) or sampler_reason)
    are_complete = [apply_env(env, snapshot) for env, snapshot in zip(envs, snapshots, strict=False)]
    if not is_resumable:
        return Continuation.RESTART
    if not all(are_complete):
        context.record_loss("env", "the previous action, which Atari's sticky actions repeat, could not be recovered")
    return Continuation.RESUME


def _find_unresumable_reason(envs: Sequence[Environment], snapshots: Sequence[EnvSnapshot]) -> str | None:
    if len(envs) != len(snapshots):
        return f"the number of environments changed from {len(snapshots)} to {len(envs)}"
    return next(filter(None, map(get_unresumable_reason, envs, snapshots)), None)
