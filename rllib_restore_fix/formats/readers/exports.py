"""Reads the output of `export_policy_checkpoint` and `export_policy_model`: a network without its config."""

import re
from collections import Counter

import numpy as np

from rllib_restore_fix.formats.parsers.object_stubs import ObjectStub, get_fields
from rllib_restore_fix.formats.parsers.tensor_bundle import TensorBundle
from rllib_restore_fix.formats.readers import values
from rllib_restore_fix.formats.readers.files import CheckpointFiles
from rllib_restore_fix.formats.records import DEFAULT_POLICY, TF_POLICY, TORCH_POLICY, CheckpointRecord, PolicyRecord

_OPTIMIZER = r"(Adam|AdamW|Adamax|Nadam|Adagrad|Adadelta|Ftrl|Momentum|RMSProp|RMSprop|SGD)(_\d+)?"
# TensorFlow 1 appends the optimizer's name to that of the weight. Keras prepends it, and appends the slot's name.
_SLOT_NAME = re.compile(rf".*/{_OPTIMIZER}|(.*/)?{_OPTIMIZER}/.*/(m|v|vhat|rms|mg|momentum|accum\w*|linear)")
# The paths, in the object graph of TensorFlow 2, of slots, of optimizers and of the metrics of `Model.compile`.
_TRAINING_STATE_PATH = re.compile(r"(^|/)(\.OPTIMIZER_SLOT|(\w*_)?optimizers?|keras_api/metrics)/")


def read_variables(files: CheckpointFiles, prefix: str, record: CheckpointRecord) -> None:
    """Populate `record` from the TensorFlow tensor bundle at `prefix`."""
    bundle = files.load_tensor_bundle(prefix)
    tensors = {
        name: array
        for name, array in bundle.tensors.items()
        if not _TRAINING_STATE_PATH.search(bundle.object_paths.get(name, ""))
    }
    scope = _find_policy_scope(bundle._replace(tensors=tensors)) or DEFAULT_POLICY
    variables = values.strip_variable_scope(tensors, scope)
    # The scalars are schedules and counters, except for SAC's temperature.
    weights = {
        name: array
        for name, array in variables.items()
        if (array.ndim or name == "log_alpha") and not _SLOT_NAME.fullmatch(name)
    }
    optimizers = values.parse_graph_optimizers(variables)
    untrained = [name for name in weights for optimizer in optimizers.values() if name not in optimizer.slots]
    record.policies[scope] = PolicyRecord(TF_POLICY, weights, optimizers, untrained=untrained)


def _find_policy_scope(bundle: TensorBundle) -> str | None:
    """Return the policy id that graph mode prefixes to the names of the layers, or None if they have no such prefix."""
    names = [name for name, array in bundle.tensors.items() if array.ndim and not _SLOT_NAME.fullmatch(name)]
    scope_counts = Counter(
        name.partition("/")[0] for name in names if name.count("/") > 1 and ".ATTRIBUTES" not in name
    )
    # Without a scope, only the weights of nested layers, such as an LSTM's cell, have names of that depth.
    if not scope_counts or any(name.count("/") == 1 and name.partition("/")[0] not in scope_counts for name in names):
        return None
    return scope_counts.most_common(1)[0][0]


def read_torch_model(files: CheckpointFiles, name: str, record: CheckpointRecord) -> None:
    """Populate `record` from the pickled or TorchScript model in the file `name`."""
    model = files.load_file(name)
    fields = get_fields(model)
    settings, record.code = values.split_settings_and_code(fields.get("model_config"), "model.")
    record.config = {"framework": "torch", "model": settings} if settings else {}
    if weights := _collect_tensors(model, ""):
        observation_space = values.parse_space(fields.get("obs_space"))
        action_space = values.parse_space(fields.get("action_space"))
        record.policies[DEFAULT_POLICY] = PolicyRecord(
            TORCH_POLICY, weights, {}, {}, observation_space, action_space, record.config
        )


def _collect_tensors(module: object, prefix: str) -> dict[str, np.ndarray]:
    """Return tensors by `state_dict` name. TorchScript modules, which Ray 1 exports, store them as attributes."""
    fields = get_fields(module)
    if "_modules" in fields:
        fields = {
            name: value
            for group in ("_parameters", "_buffers", "_modules")
            for name, value in get_fields(fields.get(group)).items()
        }
    tensors = {}
    for name, value in fields.items():
        if isinstance(value, np.ndarray):
            tensors[f"{prefix}{name}"] = value
        elif isinstance(value, ObjectStub):
            tensors |= _collect_tensors(value, f"{prefix}{name}.")
    return tensors
