"""Reads config files and `--set key=value` options."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click
import yaml

from rllib_restore_fix.cli.output import register_secrets
from rllib_restore_fix.errors import ConfigError
from rllib_restore_fix.formats.layouts import SAFETENSORS
from rllib_restore_fix.formats.records import CheckpointRecord
from rllib_restore_fix.redaction import find_redacted_keys

if TYPE_CHECKING:
    from rllib_restore_fix.cli.experiment import Experiment

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000
_QUOTED_TEXT = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_YAML_TOKEN = re.compile(r"""['"](\\?.|<[a-z ]+>)['"]""")
_CommandT = TypeVar("_CommandT", bound=Callable[..., None])


class _Loader(yaml.SafeLoader):
    """A YAML loader that enforces the limits, rejects conflicting duplicate keys, and reads integers as decimal."""

    depth = 0

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise yaml.YAMLError(f"it is nested more than {MAX_DEPTH} levels deep")
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def compose_mapping_node(self, anchor: str | None) -> yaml.MappingNode:
        node, first_values = super().compose_mapping_node(anchor), dict[str, yaml.Node]()
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                first = first_values.setdefault(key.value, value)
                # Some of RLlib's files repeat a line.
                is_same = isinstance(value, yaml.ScalarNode) and first.tag == value.tag and first.value == value.value
                if first is not value and not is_same:
                    raise yaml.YAMLError(f"line {key.start_mark.line + 1} sets {key.value!r} a second time")
        return node

    def construct_document(self, node: yaml.Node) -> object:
        # Count with aliases expanded, because a few lines of aliases can expand to billions of values.
        level, value_count = [node], 0
        while level:
            items = [item for parent in level if isinstance(parent, yaml.CollectionNode) for item in parent.value]
            level = [child for item in items for child in (item if isinstance(item, tuple) else [item])]
            value_count += len(level)
            pending_count = sum(len(child.value) for child in level if isinstance(child, yaml.CollectionNode))
            if value_count + pending_count > MAX_VALUES:
                raise yaml.YAMLError(f"it expands to more than {MAX_VALUES:,} values")
        return super().construct_document(node)

    def construct_decimal(self, node: yaml.ScalarNode) -> int:
        # YAML 1.1 reads 010 as octal.
        return int(node.value) if re.fullmatch(r"[-+]?\d+", node.value) else self.construct_yaml_int(node)


# YAML 1.1 reads 3e-4 and Python's None as strings.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)
_Loader.add_implicit_resolver("tag:yaml.org,2002:int", re.compile(r"[-+]?\d+$"), list("-+0"))
_Loader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile(r"None$"), ["N"])
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_decimal)


def _parse_yaml(text: bytes | str, source: object) -> Any:
    try:
        _reject_too_many_values(text)
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError, KeyError) as error:
        # The original error quotes the input, which may be a secret, so it is not chained.
        hint = ". Replace its non-breaking spaces." if "\xa0".encode() in os.fsencode(text) else ""
        raise ConfigError(f"{source} is not valid YAML: {_describe_yaml_error(error)}{hint}") from None


def _reject_too_many_values(text: bytes | str) -> None:
    """Count the values with libyaml, because `_Loader` takes seconds to reach the limit. It reports other errors."""
    events = yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    value_count = depth = 0
    with contextlib.suppress(yaml.YAMLError, ValueError):
        for event in events:
            value_count += isinstance(event, yaml.NodeEvent)
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if value_count > MAX_VALUES + 1 or depth > MAX_DEPTH:
                break
    if value_count > MAX_VALUES + 1:
        raise yaml.YAMLError(f"it expands to more than {MAX_VALUES:,} values")


def _describe_yaml_error(error: Exception) -> str:
    """Return the cause and position of `error`, without the source line or any quoted value."""

    def remove_values(message: str) -> str:
        return _QUOTED_TEXT.sub(lambda match: match[0] if _YAML_TOKEN.fullmatch(match[0]) else "'...'", message)

    if isinstance(error, yaml.MarkedYAMLError):
        clauses = [
            remove_values(message) + (f" at line {mark.line + 1}, column {mark.column + 1}" if mark else "")
            for message, mark in ((error.context, error.context_mark), (error.problem, error.problem_mark))
            if message
        ]
        return ": ".join(clauses)
    message = " ".join(str(error).split())
    return message if isinstance(error, yaml.YAMLError) else f"cannot convert a value: {remove_values(message)}"


def read_yaml(file: Path) -> dict[str, Any]:
    """Return the mapping in `file`. Raises `ConfigError` if it is unreadable, invalid or over a limit."""
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {file}: {error.strerror}.") from error
    if len(content) > MAX_BYTES:
        raise ConfigError(f"{file} is larger than the limit of {MAX_BYTES >> 20} MB for a config.")
    document = _parse_yaml(content, file)
    if not isinstance(document, dict):
        raise ConfigError(f"{file} must contain `key: value` lines, starting with `algorithm:` and `env:`.")
    register_secrets(document)
    return document


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse `key=value` strings, whose values are YAML. Raises `ConfigError` for a malformed one."""
    overrides = {}
    for assignment in assignments:
        key, separator, value = assignment.partition("=")
        if not (key.strip() and separator and value.strip()):
            # The text after the key may be a secret.
            abbreviated = re.sub(r"(?s)^([\w.]*[^\w.]).+", r"\1...", assignment)
            raise ConfigError(f"--set takes key=value, but got {abbreviated!r}.")
        overrides[key.strip()] = _parse_yaml(value, f"--set {key}")
    register_secrets(overrides)
    return overrides


def add_set_option(help_text: str) -> Callable[[_CommandT], _CommandT]:
    """Return a decorator that adds the repeatable `--set` option, parsed into the argument `overrides`."""
    # The callback runs before click echoes extra arguments, such as the secret in `--set api_key SECRET`.
    return click.option(
        "--set",
        "overrides",
        multiple=True,
        metavar="KEY=VALUE",
        help=help_text,
        callback=lambda context, parameter, assignments: parse_assignments(assignments),
    )


def require_unredacted_settings(record: CheckpointRecord, settings: Mapping[str, object]) -> None:
    """Raise `ConfigError` if `record` is a safetensors export, and `settings` still has its redaction markers."""
    if record.layout == SAFETENSORS and (keys := find_redacted_keys(settings)):
        options = " ".join(f"--set {key}=..." for key in keys)
        raise ConfigError(
            f"{record.path} stores {', '.join(keys)} in redacted form. Pass each value as an override: {options}"
        )


def require_supported_ray() -> None:
    """Raise `RestoreError` on an unsupported Ray version, before any other import fails less clearly."""
    importlib.import_module("rllib_restore_fix.compat")


def add_experiment_option(command: _CommandT) -> _CommandT:
    """Add the `--experiment` option, as the argument `experiment_name`."""
    help_text = "The experiment to use, if CONFIG has several."
    return click.option("--experiment", "experiment_name", metavar="NAME", help=help_text)(command)


def read_experiment(file: Path, overrides: dict[str, Any], name: str | None = None) -> Experiment:
    """Build the experiment that the YAML or Python file `file` describes, with `overrides` applied.

    Args:
        file: The config file.
        overrides: The settings of --set.
        name: The experiment to select, if the file has several.

    Raises:
        ConfigError: The file or an override is invalid, or RLlib rejects the resulting config.
    """
    file = file.expanduser()
    document = None if file.suffix.lower() == ".py" else read_yaml(file)
    if document is None and name is not None:
        raise ConfigError(f"{file} is a Python file, which has no named experiments. Remove --experiment.")
    require_supported_ray()
    from rllib_restore_fix.cli.script_experiment import build_script_experiment
    from rllib_restore_fix.cli.yaml_experiment import build_yaml_experiment

    if document is None:
        return build_script_experiment(file, overrides)
    return build_yaml_experiment(file, document, name, overrides)
