"""`rllib-restore export`: writes one policy as safetensors or ONNX."""

from pathlib import Path
from typing import Any

import click

from rllib_restore_fix.cli.config_file import add_set_option, require_supported_ray
from rllib_restore_fix.cli.output import suppress_rllib_warnings, write_output_file
from rllib_restore_fix.cli.user_code import add_stored_import_paths
from rllib_restore_fix.console import sanitize_text
from rllib_restore_fix.errors import ConfigError
from rllib_restore_fix.formats.discovery import find_checkpoint, verify_policy_files, verify_record_files
from rllib_restore_fix.formats.readers.tensor_file import serialize_policy


@click.command("export")
@click.argument("path")
@click.argument("out", type=click.Path(path_type=Path, dir_okay=False))
@click.option("--policy", "policy_id", help="The policy to export, if there are several.")
@click.option("--agent", "agent_id", help="For ONNX: the agent whose filter to use, if each agent has one.")
@add_set_option("Provide a setting that cannot be read from the checkpoint.")
def export_policy(path: str, out: Path, policy_id: str | None, agent_id: str | None, overrides: dict[str, Any]) -> None:
    """Write one policy to OUT, which ends in .safetensors or .onnx."""
    if out.suffix not in (".safetensors", ".onnx"):
        raise ConfigError(f"OUT must end in .safetensors or .onnx, but is {out}.")
    checkpoint = find_checkpoint(
        path, verify=verify_record_files if out.suffix == ".safetensors" else verify_policy_files
    )
    policy_id = checkpoint.record.resolve_policy_id(policy_id, "--policy")
    if out.suffix == ".safetensors":
        if overrides or agent_id:
            raise ConfigError("--set and --agent apply only to ONNX. Safetensors contain the policy as it was saved.")
        content = serialize_policy(checkpoint.record, policy_id)
    else:
        add_stored_import_paths(checkpoint)
        require_supported_ray()
        from rllib_restore_fix.inference import onnx_export

        with suppress_rllib_warnings():
            content = onnx_export.serialize_policy(checkpoint, checkpoint.record, policy_id, agent_id, overrides)
    write_output_file(out.expanduser(), content)
    click.echo(sanitize_text(f"Wrote the policy {policy_id!r} to {out} ({len(content):,} bytes)."))
