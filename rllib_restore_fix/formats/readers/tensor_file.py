"""One policy as a safetensors file: weights under their own names, and the rest of its record as JSON metadata."""

import dataclasses
import json
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from rllib_restore_fix.formats.parsers import plain_data
from rllib_restore_fix.formats.parsers.limits import UnsupportedFormat, translate_parse_errors
from rllib_restore_fix.formats.readers import values
from rllib_restore_fix.formats.readers.files import CheckpointFiles
from rllib_restore_fix.formats.records import (
    DEFAULT_POLICY,
    MODULE,
    TORCH_POLICY,
    CheckpointRecord,
    Connector,
    FilterRecord,
    PolicyRecord,
    Statistics,
)
from rllib_restore_fix.redaction import redact

_METADATA_KEY = "rllib_restore_fix"
_AUXILIARY_PREFIX = "rllib_restore_fix/"
"""The name prefix of the tensors that are not weights: filter statistics and space bounds."""
_HEADER_LENGTH_BYTES = 8


class _Schema(NamedTuple):
    cls: type
    attributes: dict[str, str]
    """The attribute name for each stored key."""


# The keys of these tables are stored in exports, and must not change when a class or an attribute is renamed.
_SCHEMAS = {
    "CheckpointRecord": _Schema(
        CheckpointRecord,
        {
            "path": "path",
            "layout": "layout",
            "policies": "policies",
            "ray_version": "ray_version",
            "algorithm": "algorithm",
            "iteration": "iteration",
            "counters": "counters",
            "config": "config",
            "code": "code",
            "connectors": "connectors",
            "agent_spaces": "agent_spaces",
            "has_buffer": "has_buffer",
        },
    ),
    "PolicyRecord": _Schema(
        PolicyRecord,
        {
            "dialect": "dialect",
            "weights": "weights",
            "optimizers": "optimizers",
            "filters": "filters",
            "observation_space": "observation_space",
            "action_space": "action_space",
            "config": "config",
            "counters": "counters",
            "untrained": "untrained",
        },
    ),
    "FilterRecord": _Schema(
        FilterRecord, {"statistics": "statistics", "demean": "demean", "destd": "destd", "clip": "clip"}
    ),
    "Statistics": _Schema(Statistics, {"count": "count", "mean": "mean", "squares": "squares"}),
    "Connector": _Schema(Connector, {"name": "name", "options": "options"}),
}
_CONTAINER_CLASSES = {"dict": dict, "list": list, "tuple": tuple}
_TENSOR_TAG, _BYTES_TAG = "tensor", "bytes"


def serialize_policy(record: CheckpointRecord, policy_id: str) -> bytes:
    """Return a safetensors file that contains the policy `policy_id`, without optimizers and with secrets redacted."""
    record.require_inference_state(policy_id)
    policy = record.policies[policy_id]
    policy = dataclasses.replace(policy, optimizers={}, config=redact(policy.config))
    connectors = {
        pipeline: [Connector(connector.name, redact(connector.options)) for connector in pipeline_connectors]
        for pipeline, pipeline_connectors in record.connectors.items()
    }
    exported_record = dataclasses.replace(
        record,
        path="",
        policies={policy_id: policy},
        config=redact(record.config),
        connectors=connectors,
        has_buffer=False,
    )
    tensors = dict(policy.weights)
    tensor_names = {id(array): name for name, array in tensors.items()}

    def encode_value(value: object) -> object:
        """Wrap `value` as `{tag: content}` unless it is a scalar, because JSON lacks tuples and non-string keys."""
        if isinstance(value, np.ndarray):
            name = tensor_names.setdefault(id(value), f"{_AUXILIARY_PREFIX}{len(tensors)}")
            tensors[name] = value
            return {_TENSOR_TAG: name}
        if isinstance(value, dict | list | tuple):
            tag = next(tag for tag, cls in _CONTAINER_CLASSES.items() if isinstance(value, cls))
            items = map(list, value.items()) if isinstance(value, dict) else value
            return {tag: list(map(encode_value, items))}
        for tag, schema in _SCHEMAS.items():
            if type(value) is schema.cls:
                return {tag: {key: encode_value(getattr(value, name)) for key, name in schema.attributes.items()}}
        return {_BYTES_TAG: value.hex()} if isinstance(value, bytes) else value

    document = encode_value(exported_record)
    # safetensors silently writes wrong values for an array that is not contiguous.
    contiguous_tensors = {name: np.array(array, order="C") for name, array in tensors.items()}
    return safetensors.numpy.save(contiguous_tensors, {_METADATA_KEY: json.dumps(document, separators=(",", ":"))})


def read_safetensors(files: CheckpointFiles, name: str, record: CheckpointRecord) -> None:
    """Populate `record` from the file `name`, which is an export of this package or a plain `state_dict`."""
    content = files.read_file(name)
    # The metadata is this package's own, and a newer release's is recognized, so any other failure is corruption.
    with translate_parse_errors(files.directory / name):
        _parse_safetensors(content, record)


def _parse_safetensors(content: bytes, record: CheckpointRecord) -> None:
    try:
        tensors = values.select_arrays(safetensors.numpy.load(content))
    except KeyError as error:
        # The file is well-formed, but NumPy has no such dtype.
        raise UnsupportedFormat(f"contains a tensor of type {error}") from None
    header_end = _HEADER_LENGTH_BYTES + int.from_bytes(content[:_HEADER_LENGTH_BYTES], "little")
    document = json.loads(content[_HEADER_LENGTH_BYTES:header_end]).get("__metadata__", {}).get(_METADATA_KEY)
    if document is None:
        dialect = TORCH_POLICY if any("._model." in name for name in tensors) else MODULE
        record.policies[DEFAULT_POLICY] = PolicyRecord(dialect, dict(sorted(tensors.items())))
        return

    def decode_value(value: object) -> Any:
        if not isinstance(value, dict):
            return value
        ((tag, content),) = value.items()
        if tag == _TENSOR_TAG:
            return tensors[content]
        if tag == _BYTES_TAG:
            return bytes.fromhex(content)
        if tag in _CONTAINER_CLASSES:
            return _CONTAINER_CLASSES[tag](map(decode_value, content))
        if tag not in _SCHEMAS:
            raise UnsupportedFormat(f"has metadata of the unknown type {tag!r}")
        schema = _SCHEMAS[tag]
        if unknown_keys := content.keys() - schema.attributes.keys():
            raise UnsupportedFormat(f"has the unknown metadata field {tag}.{min(unknown_keys)}")
        return schema.cls(**{schema.attributes[key]: decode_value(item) for key, item in content.items()})

    stored_record = decode_value(plain_data.enforce_limits(json.loads(document)))
    for field in dataclasses.fields(record):
        if field.name not in ("path", "layout"):
            setattr(record, field.name, getattr(stored_record, field.name))
    for policy in record.policies.values():
        policy.weights = {name: plain_data.convert_to_array(array) for name, array in policy.weights.items()}
