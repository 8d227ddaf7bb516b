"""`rllib-restore evaluate`: runs episodes in one environment, in this process."""

from __future__ import annotations

import contextlib
import json
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import click
import numpy as np

from rllib_restore_fix.cli.config_file import (
    add_set_option,
    require_supported_ray,
    require_unredacted_settings,
)
from rllib_restore_fix.cli.output import register_secrets, suppress_rllib_warnings
from rllib_restore_fix.cli.user_code import add_stored_import_paths, find_stored_config_script, run_config_script
from rllib_restore_fix.console import sanitize_text
from rllib_restore_fix.errors import ConfigError, describe_error
from rllib_restore_fix.formats.discovery import find_checkpoint, verify_policy_files
from rllib_restore_fix.formats.records import MODULE
from rllib_restore_fix.redaction import redact_text
from rllib_restore_fix.serialization.columns import UnavailableValue
from rllib_restore_fix.serialization.nested import map_leaves

if TYPE_CHECKING:
    import gymnasium as gym

    from rllib_restore_fix.inference.policy import LoadedPolicy
    from rllib_restore_fix.inference.source import PolicySource

# The settings that this command applies itself. All other overrides apply to the policy.
_EPISODE_SETTINGS = ("env", "env_config", "policy_mapping_fn")
_SINGLE_AGENT_ID = None
_DEFAULT_FPS = 30


@click.command("evaluate")
@click.argument("path")
@click.option("--episodes", default=5, show_default=True, type=click.IntRange(1), help="Episodes to run.")
@click.option("--max-steps", default=100_000, show_default=True, type=click.IntRange(1), help="Steps per episode.")
@click.option("--seed", default=0, show_default=True, type=click.IntRange(0), help="The seed of the first episode.")
@click.option("--explore", is_flag=True, help="Sample actions, as training does.")
@click.option("--policy", "policy_id", help="The policy for every agent, instead of the checkpoint's mapping.")
@click.option("--video", type=click.Path(path_type=Path), help="Record the episodes, as .gif or .mp4.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, and any other output to standard error.")
@add_set_option("Provide a setting that cannot be read from the checkpoint.")
def evaluate_checkpoint(
    path: str,
    episodes: int,
    max_steps: int,
    seed: int,
    explore: bool,
    policy_id: str | None,
    video: Path | None,
    as_json: bool,
    overrides: dict[str, Any],
) -> None:
    """Run episodes, and print their returns. Starts no cluster."""
    checkpoint = find_checkpoint(path, verify=verify_policy_files)
    add_stored_import_paths(checkpoint)
    require_supported_ray()
    from rllib_restore_fix.inference.source import open_policy_source

    episode_overrides = {key: value for key, value in overrides.items() if key.partition(".")[0] in _EPISODE_SETTINGS}
    policy_overrides = {key: value for key, value in overrides.items() if key not in episode_overrides}
    recorder = _VideoRecorder(video) if video else None
    results: list[dict[str, Any]] = []
    # An environment may print.
    with suppress_rllib_warnings(), contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        if config_script := find_stored_config_script(checkpoint):
            run_config_script(config_script)  # It may register the environment or a model.
        with open_policy_source(checkpoint, None, policy_overrides) as source:
            settings = _resolve_episode_settings(source, episode_overrides)
            with contextlib.closing(_create_env(source, settings, should_render=bool(video))) as env:
                policies = _AgentPolicies(source, env, policy_id, settings["policy_mapping_fn"])
                for index in range(episodes):
                    agent_returns, step_count = _run_episode(env, policies, seed + index, max_steps, explore, recorder)
                    results.append({"seed": seed + index, "return": sum(agent_returns.values()), "steps": step_count})
                    if policies.is_multi_agent:
                        results[-1]["agent_returns"] = {str(agent): value for agent, value in agent_returns.items()}
                    if not as_json:
                        click.echo(_format_episode(index, results[-1]))
        returns = [result["return"] for result in results]
        mean, deviation = float(np.mean(returns)), float(np.std(returns))
        if not as_json:
            click.echo(f"mean return {mean:.2f} ± {deviation:.2f} over {episodes} episodes")
        if recorder:
            recorder.close()
            click.echo(sanitize_text(f"Wrote {video}."))
    if as_json:
        summary = {"path": redact_text(str(checkpoint.location)), "iteration": checkpoint.iteration}
        summary |= {"mean_return": mean, "std_return": deviation, "episodes": results}  # type: ignore[dict-item]
        click.echo(json.dumps(map_leaves(_replace_non_finite, summary), indent=2))


def _format_episode(index: int, result: dict[str, Any]) -> str:
    summary = f"episode {index + 1}: return {result['return']:.2f}"
    if "agent_returns" in result:
        summary += f" ({', '.join(f'{agent}: {value:.2f}' for agent, value in result['agent_returns'].items())})"
    return sanitize_text(f"{summary}, {result['steps']:,} steps")


def _replace_non_finite(value: object) -> object:
    """JSON has no NaN or infinity."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


def override_env_config(env_config: dict[str, Any], dotted_key: str, value: object) -> dict[str, Any]:
    """Return a copy of `env_config` with `dotted_key` set to `value`, descending into the dicts that exist."""
    name, _, nested_key = dotted_key.partition(".")
    if nested_key and isinstance(env_config.get(name), dict):
        return env_config | {name: override_env_config(env_config[name], nested_key, value)}
    return env_config | {dotted_key: value}


def _resolve_episode_settings(source: PolicySource, overrides: dict[str, Any]) -> dict[str, Any]:
    from rllib_restore_fix.checkpointing import stock
    from rllib_restore_fix.config.overrides import import_setting_value

    stored = stock.read_config(source.directory).state if source.directory and source.stack else source.record.config
    settings: dict[str, Any] = {
        key: None if isinstance(stored.get(key), UnavailableValue) else stored.get(key) for key in _EPISODE_SETTINGS
    }
    settings["env_config"] = dict(settings["env_config"] or {}) | overrides.get("env_config", {})
    for key, value in overrides.items():
        if key.startswith("env_config."):
            settings["env_config"] = override_env_config(settings["env_config"], key.partition(".")[2], value)
        elif key == "policy_mapping_fn":
            settings[key] = import_setting_value(value, key)
        elif key != "env_config":
            settings[key] = value
    require_unredacted_settings(source.record, settings)
    register_secrets(settings)
    return settings


def _create_env(source: PolicySource, settings: dict[str, Any], should_render: bool) -> gym.Env[Any, Any]:
    from ray.rllib.algorithms.algorithm import Algorithm
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
    from ray.rllib.env.env_context import EnvContext
    from ray.rllib.env.wrappers.atari_wrappers import is_atari, wrap_deepmind

    from rllib_restore_fix.config.environment import require_env

    hint = "Specify it with --set env=CartPole-v1 or env=package.module:Class."
    if settings["env"] is None:
        raise ConfigError(f"{source.record.path} does not contain an environment that can be loaded here. {hint}")
    config = AlgorithmConfig().environment(settings["env"], disable_env_checking=True)
    require_env(config, hint)
    env_config = dict(settings["env_config"])
    if should_render:
        env_config["render_mode"] = "rgb_array"
    try:
        env: Any = Algorithm._get_env_id_and_creator(config.env, config)[1](EnvContext(env_config, worker_index=0))
    except Exception as error:
        raise ConfigError(f"Cannot create the environment {config.env!r}: {describe_error(error)}. {hint}") from error
    policy = next(iter(source.record.policies.values()))
    # During training, the Policy stack's rollout worker adds these wrappers.
    if policy.dialect != MODULE and policy.config.get("preprocessor_pref") == "deepmind" and is_atari(env):
        model = policy.config["model"]
        return wrap_deepmind(env, dim=model.get("dim", 84), framestack=bool(model.get("framestack", True)))
    return env


class _AgentPolicies:
    """Loads a separate policy instance for each agent, because each agent has its own recurrent state."""

    def __init__(
        self,
        source: PolicySource,
        env: gym.Env[Any, Any],
        policy_id: str | None,
        policy_mapping: Callable[..., str] | None,
    ) -> None:
        from ray.rllib.env.multi_agent_env import MultiAgentEnv

        self.is_multi_agent = isinstance(getattr(env, "unwrapped", env), MultiAgentEnv)
        self._source, self._policy_mapping = source, policy_mapping
        self._loaded_policies: dict[tuple[Hashable, str], LoadedPolicy] = {}
        self._policy_id: str | None = None
        has_choice = self.is_multi_agent and callable(policy_mapping) and len(source.record.policies) > 1
        if policy_id is not None or not has_choice:
            self._policy_id = source.record.resolve_policy_id(
                policy_id, "--policy, unless you --set policy_mapping_fn,"
            )
        if self._policy_id and source.record.policies[self._policy_id].observation_space is None:
            source.overrides |= {"observation_space": env.observation_space, "action_space": env.action_space}
        self._episode_count = 0
        self.start_episode()

    def start_episode(self) -> None:
        """Discard the agents' policy assignments of the previous episode."""
        self._active_policies: dict[Hashable, LoadedPolicy] = {}
        self._episode_count += 1
        # A mapping function may use the episode's id, which has a different attribute name on each API stack.
        self._episode = SimpleNamespace(id_=f"{self._episode_count:032x}", episode_id=self._episode_count)

    def get_policy(self, agent_id: Hashable) -> LoadedPolicy:
        """Return the policy of `agent_id`, which is reset on its first use in each episode."""
        if agent_id not in self._active_policies:
            from rllib_restore_fix.inference.policy import build_policy

            record = self._source.record
            policy_id = self._policy_id or record.resolve_policy_id(self._map_agent(agent_id), "the mapping function")
            if (agent_id, policy_id) not in self._loaded_policies:
                self._loaded_policies[agent_id, policy_id] = build_policy(self._source, policy_id, agent_id)
            self._active_policies[agent_id] = self._loaded_policies[agent_id, policy_id]
            self._active_policies[agent_id].reset()
        return self._active_policies[agent_id]

    def _map_agent(self, agent_id: Hashable) -> str | None:
        if self._policy_mapping is None:
            return None
        if next(iter(self._source.record.policies.values())).dialect == MODULE:
            return self._policy_mapping(agent_id, self._episode)
        return self._policy_mapping(agent_id, self._episode, worker=None)


class _VideoRecorder:
    """Writes the frames that an environment renders to a .gif or .mp4 file."""

    def __init__(self, file: Path) -> None:
        if file.suffix not in (".gif", ".mp4"):
            raise ConfigError(f"--video must end in .gif or .mp4, but is {file}.")
        if not find_spec("imageio") or (file.suffix == ".mp4" and not find_spec("imageio_ffmpeg")):
            raise ConfigError("--video needs this package's extra [video].")
        self._file = file.expanduser()
        self._writer: Any = None

    def add_frame(self, env: gym.Env[Any, Any]) -> None:
        """Render `env`, and append the frame. Raises `ConfigError` if it does not render an image."""
        try:
            frame: object = env.render()
        except Exception as error:
            raise ConfigError(f"The environment cannot render: {describe_error(error)}") from error
        if not (isinstance(frame, np.ndarray) and frame.ndim == 3):
            raise ConfigError(
                'For --video, render() must return an image when the environment\'s config has render_mode="rgb_array".'
            )
        self._writer = self._writer or self._open_writer(env.metadata.get("render_fps") or _DEFAULT_FPS)
        self._writer.append_data(frame)

    def close(self) -> None:
        """Finish writing the file."""
        self._writer.close()

    def _open_writer(self, fps: float) -> Any:
        import imageio.v2 as imageio

        self._file.parent.mkdir(parents=True, exist_ok=True)
        if self._file.suffix == ".gif":
            return imageio.get_writer(self._file, duration=1000 / fps)
        # H.264 requires an even width and height.
        return imageio.get_writer(self._file, fps=fps, macro_block_size=2)


def _run_episode(
    env: gym.Env[Any, Any],
    policies: _AgentPolicies,
    seed: int,
    max_steps: int,
    explore: bool,
    recorder: _VideoRecorder | None,
) -> tuple[dict[Hashable, float], int]:
    """Run one episode, and return each agent's return and the number of steps."""

    def index_by_agent(value: object) -> Any:
        return value if policies.is_multi_agent else {_SINGLE_AGENT_ID: value}

    policies.start_episode()
    observations, step_count = index_by_agent(env.reset(seed=seed)[0]), 0
    agent_returns: dict[Hashable, float] = defaultdict(float)
    rewards_since_action: dict[Hashable, float] = defaultdict(float)
    while step_count < max_steps:
        if recorder:
            recorder.add_frame(env)
        actions = {
            agent: policies.get_policy(agent).act(observation, rewards_since_action.pop(agent, 0.0), explore=explore)
            for agent, observation in observations.items()
        }
        step_result = env.step(actions if policies.is_multi_agent else actions[_SINGLE_AGENT_ID])
        observations, rewards, terminated, truncated = map(index_by_agent, step_result[:4])
        step_count += 1
        for agent, reward in rewards.items():
            agent_returns[agent] += float(reward)
            rewards_since_action[agent] += float(reward)
        done_agents = {agent for flags in (terminated, truncated) for agent in flags if flags[agent]}
        if ("__all__" if policies.is_multi_agent else _SINGLE_AGENT_ID) in done_agents:
            break
        observations = {agent: observation for agent, observation in observations.items() if agent not in done_agents}
    return dict(agent_returns), step_count
