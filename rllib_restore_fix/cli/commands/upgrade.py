"""`rllib-restore upgrade`: builds the translated algorithm, restores the old checkpoint into it, and saves it."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import click

from rllib_restore_fix.cli.config_file import (
    add_set_option,
    require_supported_ray,
    require_unredacted_settings,
)
from rllib_restore_fix.cli.output import register_secrets, suppress_rllib_warnings
from rllib_restore_fix.cli.user_code import add_stored_import_paths
from rllib_restore_fix.console import sanitize_text
from rllib_restore_fix.errors import ConfigError
from rllib_restore_fix.formats.discovery import VerifiedCheckpoint, fetch_all_files, find_checkpoint
from rllib_restore_fix.formats.records import CheckpointRecord
from rllib_restore_fix.report import RestoreReport
from rllib_restore_fix.storage.location import Location

if TYPE_CHECKING:
    from rllib_restore_fix.algorithms import FullStateAlgorithm
    from rllib_restore_fix.upgrade.translation import Translation


@click.command("upgrade")
@click.argument("old")
@click.argument("new")
@add_set_option("Provide a setting that cannot be read from the checkpoint.")
def upgrade_checkpoint(old: str, new: str, overrides: dict[str, Any]) -> None:
    """Convert OLD to a checkpoint NEW that the installed Ray can resume from. OLD is never changed."""
    checkpoint, output_directory = find_checkpoint(old, verify=fetch_all_files), Location.resolve(new)
    _validate_output_directory(Location.resolve(old), output_directory)
    register_secrets(checkpoint.record.config)
    add_stored_import_paths(checkpoint)
    require_supported_ray()
    with suppress_rllib_warnings():
        translation, report = _convert_checkpoint(checkpoint, output_directory, overrides)
    click.echo(format_summary(report, output_directory, translation.notes, translation.dropped))


def format_summary(
    report: RestoreReport, output_directory: Location, notes: list[str], dropped_settings: Mapping[str, str]
) -> str:
    """Return what an upgrade restored, lost and dropped, with secrets redacted."""
    lines = [f"Upgraded iteration {report.iteration} of {report.path} to {output_directory}."]
    lines += [f"  {note}" for note in notes]
    lines.append(f"  kept: {', '.join(report.restored)}")
    lines += [f"  lost: {name}: {reason}" for name, reason in report.lost.items()]
    if report.unused:
        lines.append(f"  unused weights: {', '.join(report.unused)}")
    lines += [f"  dropped setting: {key.lstrip('_')} = {value}" for key, value in dropped_settings.items()]
    return "\n".join(map(sanitize_text, lines))


def _validate_output_directory(input_location: Location, output_directory: Location) -> None:
    input_path, output_path = (
        Path(location.path).resolve() if location.is_local else Path(location.path)
        for location in (input_location, output_directory)
    )
    if output_path.is_relative_to(input_path):
        raise ConfigError(
            f"{output_directory} is or is inside {input_location}, which is never changed. Specify another directory."
        )
    if output_directory.exists() and (not output_directory.is_directory() or output_directory.list_children()):
        raise ConfigError(f"{output_directory} exists already. Specify a new or empty directory.")


def _convert_checkpoint(
    checkpoint: VerifiedCheckpoint, output_directory: Location, overrides: Mapping[str, Any]
) -> tuple[Translation, RestoreReport]:
    from rllib_restore_fix.algorithms import restorable
    from rllib_restore_fix.checkpointing.open import open_checkpoint
    from rllib_restore_fix.config.overrides import validate_config
    from rllib_restore_fix.resources.cluster import scale_to_cluster
    from rllib_restore_fix.state.core.run_context import get_run_metadata
    from rllib_restore_fix.upgrade.translation import has_same_weight_format, translate_config

    record = checkpoint.record
    translation = translate_config(record, overrides)
    config = translation.config
    require_unredacted_settings(record, {key.lstrip("_"): value for key, value in vars(config).items()})
    _require_code_settings(record, translation)
    validate_config(config)
    requested, _ = scale_to_cluster(config, True, translation.fixed_settings)
    algorithm = cast("FullStateAlgorithm", restorable(translation.algorithm_class)(config))
    try:
        get_run_metadata(algorithm).requested = requested
        with open_checkpoint(checkpoint) as opened:
            has_same_policies = record.policies.keys() == set(config.policies)
            if not (opened.info and has_same_policies and has_same_weight_format(record, config)):
                opened.record = record
            algorithm._restore_open_checkpoint(opened)
        algorithm.save(output_directory)  # type: ignore[arg-type]
        return translation, cast(RestoreReport, algorithm.restore_report)
    finally:
        algorithm.stop()


def _require_code_settings(record: CheckpointRecord, translation: Translation) -> None:
    """Raise `ConfigError` if the environment or the policy mapping was stored as code, and has no override.

    An offline config needs no environment, so its spaces are set from `record`.
    """
    from rllib_restore_fix import compat
    from rllib_restore_fix.config.environment import require_env
    from rllib_restore_fix.transfer.spaces import build_space

    config, dropped = translation.config, translation.dropped
    if config.env is None and config.input_ == "sampler":
        problem = f"was {dropped['env']}, which cannot be migrated" if "env" in dropped else "is not stored in it"
        raise ConfigError(
            f"The environment of {record.path} {problem}. "
            "Specify it with --set env=CartPole-v1 or env=package.module:Class."
        )
    if config.env is None and config.observation_space is None:
        policy = next(iter(record.policies.values()))
        config.observation_space = build_space(policy.observation_space)  # type: ignore[assignment]
        config.action_space = build_space(policy.action_space)  # type: ignore[assignment]
    require_env(config, "Install it, or specify it with --set env=package.module:Class.")
    if compat.is_multi_agent(config) and "policy_mapping_fn" not in translation.fixed_settings:
        raise ConfigError(
            f"{record.path} has the policies {', '.join(record.policies)}, and the function that maps agents to them "
            "cannot be migrated. Specify one with --set policy_mapping_fn=package.module:function."
        )
