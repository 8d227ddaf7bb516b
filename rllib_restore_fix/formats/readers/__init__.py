"""Reads any RLlib checkpoint or export into a `CheckpointRecord`, without running stored code or importing Ray."""

import contextlib

from rllib_restore_fix.errors import CorruptCheckpointError
from rllib_restore_fix.formats import layouts
from rllib_restore_fix.formats.layouts import Layout
from rllib_restore_fix.formats.parsers.limits import (
    ReaderLimitError,
    UnsupportedCheckpointError,
    translate_structure_errors,
)
from rllib_restore_fix.formats.readers import exports, modules, policies, tensor_file
from rllib_restore_fix.formats.readers.files import CheckpointFiles
from rllib_restore_fix.formats.records import CheckpointRecord
from rllib_restore_fix.formats.stock_files import attribute_errors_to_newer_format, read_stock_iteration
from rllib_restore_fix.storage.stored_checkpoint import StoredCheckpoint

_READERS = {
    layouts.LEARNER_ALGORITHM: modules.read_algorithm,
    layouts.POLICY_ALGORITHM: policies.read_algorithm,
    layouts.SINGLE_FILE: policies.read_single_file,
    layouts.POLICY: policies.read_policy_directory,
    layouts.RL_MODULE: modules.read_module_directory,
    layouts.SAVER_BUNDLE: exports.read_variables,
    layouts.SAVED_MODEL: exports.read_variables,
    layouts.TORCH_MODEL: exports.read_torch_model,
    layouts.SAFETENSORS: tensor_file.read_safetensors,
}


def read_record(checkpoint: StoredCheckpoint, layout: Layout | None) -> CheckpointRecord:
    """Parse the files of `checkpoint`, whose detected layout is `layout`.

    Raises:
        CorruptCheckpointError: A file with weights is missing, or a file cannot be parsed.
        UnsupportedCheckpointError: A file exceeds a limit of the reader, or no weights have a known structure.
    """
    location = checkpoint.location
    with attribute_errors_to_newer_format(location):
        if layout is None and layouts.is_component_directory(location):
            raise UnsupportedCheckpointError(
                f"{location} is the checkpoint of one of an algorithm's components. Specify the directory of the "
                "algorithm, or of an RLModule."
            )
        if layout is None:
            raise CorruptCheckpointError(f"{location} lacks the state file of its algorithm, policy or module.")
        record = CheckpointRecord(str(location), layout.kind, {})
        with translate_structure_errors(location):
            _READERS[layout.kind](CheckpointFiles(layout.directory, checkpoint), layout.name, record)
            for policy_id, policy in record.policies.items():
                if not (isinstance(policy_id, str) and all(isinstance(name, str) for name in policy.weights)):
                    raise ValueError("a policy id or a weight name is not a string")
        _validate_policies(record)
    record.has_buffer |= bool(checkpoint.manifest and checkpoint.manifest.info.get("replay_steps"))
    return record


def _validate_policies(record: CheckpointRecord) -> None:
    """Raise if `record` lacks all weights. Otherwise move the policies without any last, as callers use the first."""
    with_weights = {policy_id: policy for policy_id, policy in record.policies.items() if policy.weights}
    if not with_weights:
        if reasons := [reason for key, reason in record.unreadable.items() if key.endswith("/weights")]:
            raise UnsupportedCheckpointError(f"{record.path} has no weights that this release can read: {reasons[0]}.")
        if not record.policies:
            raise UnsupportedCheckpointError(f"{record.path} contains no policy or network.")
        return
    for policy_id in record.policies.keys() - with_weights.keys():
        record.policies[policy_id].dialect = next(iter(with_weights.values())).dialect
    record.policies = with_weights | record.policies


def read_partial_record(checkpoint: StoredCheckpoint, layout: Layout) -> CheckpointRecord:
    """Return the fields that are readable within the limits, after `read_record` raised `ReaderLimitError`.

    The result is for display only: policies, optimizers and filters may be absent.
    """
    record = CheckpointRecord(str(checkpoint.location), layout.kind, {})
    files = CheckpointFiles(layout.directory, checkpoint)
    with contextlib.suppress(ReaderLimitError), translate_structure_errors(checkpoint.location):
        _READERS[layout.kind](files, layout.name, record)
    if layout.kind == layouts.POLICY_ALGORITHM and not record.config:
        # The algorithm's state, which contains the replay buffer, is unreadable. Each policy has a copy of the config.
        with contextlib.suppress(ReaderLimitError), translate_structure_errors(checkpoint.location):
            policies.add_policies(files, record, {})
        record.config = next((policy.config for policy in record.policies.values()), {})
    if record.iteration is None:
        record.iteration = read_stock_iteration(layout.directory)
    return record
