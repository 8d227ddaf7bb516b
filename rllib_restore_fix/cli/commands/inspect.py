"""`rllib-restore inspect`: describes a checkpoint."""

import contextlib
import functools
import json
import math
from typing import Any

import click
from rich.filesize import decimal

from rllib_restore_fix.cli.checkpoint_summary import check_checkpoint, read_logged_returns, read_stored_result
from rllib_restore_fix.console import sanitize_text, suppress_log_warnings
from rllib_restore_fix.errors import RestoreError
from rllib_restore_fix.formats.discovery import VerifiedCheckpoint, find_candidates, find_checkpoint
from rllib_restore_fix.formats.parsers.limits import ReaderLimitError
from rllib_restore_fix.formats.readers import read_partial_record
from rllib_restore_fix.formats.records import CheckpointRecord, PolicyRecord
from rllib_restore_fix.manager.stop_conditions import ITERATION, Metrics
from rllib_restore_fix.redaction import redact
from rllib_restore_fix.serialization.nested import map_leaves
from rllib_restore_fix.storage.location import Location

_JSON_ONLY_KEYS = ("settings", "sites", "run_id", "code")
# The other entries are keyed by policy id or part name. A policy named "auth" is not a secret.
_SETTING_KEYS = ("settings", "env")


@click.command("inspect")
@click.argument("path")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every setting.")
def inspect_checkpoint(path: str, as_json: bool) -> None:
    """Describe a checkpoint. For a run, describe the newest valid one, and list all."""
    location = Location.resolve(path)
    candidates = find_candidates(location)
    rows = [] if candidates == [location] else _list_checkpoints(candidates)
    try:
        description = describe_checkpoint(find_checkpoint(path))
    except RestoreError:
        if rows and not as_json:
            click.echo(_format_table(rows))
        raise
    if as_json:
        click.echo(json.dumps(description | ({"checkpoints": rows} if rows else {}), indent=2))
    else:
        click.echo(_format_description(description) + (f"\n\n{_format_table(rows)}" if rows else ""))


def _list_checkpoints(directories: list[Location]) -> list[dict[str, Any]]:
    """Return the row of each checkpoint of a run, oldest first. A value that cannot be read is None."""
    get_logged_returns = functools.cache(lambda: read_logged_returns(directories[0].parent))
    rows = []
    for directory in reversed(directories):
        status, _, checkpoint = check_checkpoint(directory)
        with contextlib.suppress(RestoreError), suppress_log_warnings():
            checkpoint = checkpoint or VerifiedCheckpoint(directory)
        metrics = Metrics(read_stored_result(checkpoint) if checkpoint else {})
        iteration, mean_return = metrics.get_value(ITERATION), metrics.get_mean_return()
        if mean_return is None and iteration is not None:
            mean_return = get_logged_returns().get(iteration)
        if checkpoint and checkpoint.manifest:
            size = checkpoint.manifest.size
        else:
            size = sum(directory.get_file_sizes(directory.list_files()).values())
        rows.append(
            {
                "checkpoint": directory.name,
                "iteration": None if iteration is None else int(iteration),
                "return": mean_return if mean_return is not None and math.isfinite(mean_return) else None,
                "bytes": size,
                "status": status,
            }
        )
    return rows


def _format_table(rows: list[dict[str, Any]]) -> str:
    lines = [("checkpoint", "iteration", "return", "size", "status")]
    for row in rows:
        iteration = "-" if row["iteration"] is None else f"{row['iteration']:,}"
        mean_return = "-" if row["return"] is None else f"{row['return']:.2f}"
        lines.append((sanitize_text(row["checkpoint"]), iteration, mean_return, decimal(row["bytes"]), row["status"]))
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(f"{cell:{align}{width}}" for cell, align, width in zip(line, "<>>><", widths, strict=True)).rstrip()
        for line in lines
    )


def describe_checkpoint(checkpoint: VerifiedCheckpoint) -> dict[str, Any]:
    """Return a JSON-serializable description of `checkpoint`, with secrets redacted.

    If a stock checkpoint exceeds a limit of the reader, the key "incomplete" contains the reason.
    """
    manifest = checkpoint.manifest
    description: dict[str, Any] = {"path": str(checkpoint.location)}
    if manifest and manifest.info:
        description |= {"full_state": True, "format": manifest.format, "bytes": manifest.size, **manifest.info}
    else:
        description |= {"full_state": False, **_describe_stock_checkpoint(checkpoint)}
    return {
        key: redact(value) if key in _SETTING_KEYS else map_leaves(redact, value) for key, value in description.items()
    }


def _describe_stock_checkpoint(checkpoint: VerifiedCheckpoint) -> dict[str, Any]:
    try:
        return _describe_record(checkpoint.record)
    except ReaderLimitError as error:
        if checkpoint.layout is None:
            raise
        return _describe_record(read_partial_record(checkpoint, checkpoint.layout)) | {"incomplete": str(error)}


def _describe_record(record: CheckpointRecord) -> dict[str, Any]:
    return {
        "layout": record.layout,
        "algorithm": record.algorithm,
        "env": _convert_to_json(record.config.get("env", record.code.get("env"))),
        "iteration": record.iteration,
        "env_steps": record.counters.get("num_env_steps_sampled"),
        "versions": {"ray": record.ray_version},
        "policies": {policy_id: _describe_policy(policy) for policy_id, policy in record.policies.items()},
        "settings": _convert_to_json(record.config) | record.code,
    } | ({"unreadable": record.unreadable} if record.unreadable else {})


def _describe_policy(policy: PolicyRecord) -> str:
    contents = [f"{sum(array.size for array in policy.weights.values()):,} weights in {len(policy.weights)} tensors"]
    if any(optimizer.slots for optimizer in policy.optimizers.values()):
        contents.append("optimizer")
    if policy.filters:
        contents.append("filter")
    return f"{policy.dialect} ({', '.join(contents)})"


def _convert_to_json(value: object) -> Any:
    if isinstance(value, dict):
        return {str(key): _convert_to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_convert_to_json, value))
    is_json_scalar = isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value))
    return value if is_json_scalar else str(value)


def _format_description(description: dict[str, Any]) -> str:
    rows = {key.replace("_", " "): value for key, value in description.items() if key not in _JSON_ONLY_KEYS}
    width = max(map(len, rows))
    return "\n".join(sanitize_text(f"{label:{width}}  {_format_value(value)}") for label, value in rows.items())


def _format_value(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}: {_format_value(item)}" for key, item in value.items()) or "none"
    if isinstance(value, list):
        return ", ".join(map(_format_value, value))
    if value is None:
        return "unknown"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:,}" if isinstance(value, int) else str(value)
