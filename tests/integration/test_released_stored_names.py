"""Every name that released code stores is in a fixture, so that renaming it fails the test that opens the fixture."""

import contextlib
import json
import pickletools
import re

import pytest
import zstandard

PACKAGE = "rllib_restore_fix"
PICKLE_START = re.compile(rb"\x80[\x04\x05]\x95")

# Each global, with the fixture files that refer to it.
PICKLED_GLOBALS = [
    ("algorithms.RestorablePPO", "user-script-*/learner_stack/checkpoint/class_and_ctor_args.pkl"),
    ("algorithms.RestorablePPO", "user-script-*/learner_stack/checkpoint/full_state/config.zst"),
    ("algorithms.FullStateAlgorithm", "user-script-*/policy_stack/checkpoint/algorithm_state.pkl"),
    ("algorithms.FullStateAlgorithm", "user-script-*/policy_stack/checkpoint/full_state/config.zst"),
    ("protocol.CheckpointAttributes", "user-script-*/*_stack/checkpoint/full_state/config.zst"),
    ("state.policy_stack.mixins.FullStateTorchPolicy", "user-script-*/*/checkpoint/policies/*/policy_state.pkl"),
    ("state.policy_stack.mixins.FullStateTFPolicy", "tensorflow-script-*/*/checkpoint/policies/*/policy_state.pkl"),
    ("tune.callback.FullStateCallback", "tune-*/experiment/tuner.pkl"),
    ("tune.loggers.DurableLogs", "tune-*/experiment/tuner.pkl"),
    ("tune.loggers.NoCsvLogger", "tune-*/experiment/tuner.pkl"),
    ("tune.loggers.NoTensorBoardLogger", "tune-*/experiment/tuner.pkl"),
    ("state.pickling.tensor_on", "encodings-*/cuda_tensors/checkpoint/full_state/algorithm.0.zst"),
    ("foreign.upgrade.sac_catalog.JointCriticCatalog", "conversions-*/upgraded_sac/checkpoint/full_state/config.zst"),
    ("foreign.upgrade.sac_catalog.JointCriticCatalog", "conversions-*/upgraded_sac/checkpoint/class_and_ctor_args.pkl"),
]

# Names that are stored as strings, with the fixture files that contain them.
STORED_STRINGS = {
    "format-*/policy_stack/checkpoint/algorithm_state.pkl": [f"{PACKAGE}.restorable"],
    "format-*/policy_stack/checkpoint/policies/*/policy_state.pkl": [f"{PACKAGE}.restorable_policy", "full_state"],
    "format-*/learner_stack/checkpoint/class_and_ctor_args.pkl": [f"{PACKAGE}.restorable"],
    "format-*/*/checkpoint/full_state/config.zst": ["algorithm_class", "requested", "arguments", "keywords"],
    "format-*/*/checkpoint/full_state.json": ["size", "xxh3", "policy_stack", "learner_stack", "tf_dreamer"],
    "format-*/learner_stack/checkpoint/full_state/*.zst": ["loose_parameters", "=lead"],
    "user-script-*/learner_stack/checkpoint/full_state.json": ["extra"],
    "user-script-*/learner_stack/checkpoint/full_state/*.zst": [
        "self", "module default_policy", "CountingConnector #2", "unsaved", "ConstantCallback.threshold", "wide",
    ],
    "user-script-*/policy_stack/checkpoint/full_state/*.zst": [
        "what it adds to RLlib's state", "its exploration's state", "unpolled", "edits",
    ],
    "tensorflow-script-*/*/checkpoint/full_state/*.zst": ["variable 0"],
    "encodings-*/*/checkpoint/full_state/**/*.zst": ['["once"', '["filled"', '["spliced",[[['],
    "environments-*/*/checkpoint/full_state/env_runner.0.zst": ["held_action", "resets_next"],
    # The digest that follows covers the name `JointCriticCatalog`.
    "conversions-*/upgraded_sac/checkpoint/full_state.json": ["RLModuleSpec #"],
    "tune-*/experiment/full_state_journal/trial_*.pkl": [
        "state", "status", "ended_at", "ended_by_limit",
    ],
    "tune-*/experiment/full_state_journal/experiment.pkl": ["trial_ids", "searcher", "progress", "overrides"],
    "tune-*/experiment/*/params.pkl": ["_fitted_from"],
}  # fmt: skip

EXPORTED_FIELDS = {
    "CheckpointRecord": {
        "path", "layout", "policies", "ray_version", "algorithm", "iteration", "counters", "config", "code",
        "connectors", "agent_spaces", "has_buffer",
    },
    "PolicyRecord": {
        "dialect", "weights", "optimizers", "filters", "observation_space", "action_space", "config", "counters",
        "untrained",
    },
    "FilterRecord": {"statistics", "demean", "destd", "clip"},
    "Statistics": {"count", "mean", "squares"},
    "Connector": {"name", "options"},
}  # fmt: skip


def read_decompressed(file):
    if file.suffix != ".zst":
        return file.read_bytes()
    with zstandard.ZstdDecompressor().stream_reader(file.read_bytes(), read_across_frames=True) as stream:
        return stream.read()


def find_pickled_globals(content):
    """Returns `module.name` for each global of each pickle in `content`, without unpickling."""
    names = set()
    for start in PICKLE_START.finditer(content):
        memo, arguments = [], [None]
        with contextlib.suppress(ValueError, IndexError):  # Array data can begin like a pickle.
            for opcode, argument, _ in pickletools.genops(content[start.start() :]):
                if opcode.name == "STACK_GLOBAL":
                    names.add(f"{arguments[-2]}.{arguments[-1]}")
                if opcode.name == "MEMOIZE":
                    memo.append(arguments[-1])
                elif opcode.name != "FRAME":
                    arguments.append(memo[argument] if opcode.name.endswith("BINGET") else argument)
    return names


@pytest.mark.parametrize(("name", "pattern"), PICKLED_GLOBALS)
def test_fixture_refers_to_pickled_global(fixtures, name, pattern):
    names = set().union(*(find_pickled_globals(read_decompressed(file)) for file in fixtures.glob(pattern)))
    assert f"{PACKAGE}.{name}" in names


@pytest.mark.parametrize("pattern", STORED_STRINGS)
def test_fixture_contains_stored_strings(fixtures, pattern):
    content = b"".join(map(read_decompressed, fixtures.glob(pattern)))
    assert [string for string in STORED_STRINGS[pattern] if string.encode() not in content] == []


def test_exports_contain_every_record_class_and_field(fixtures):
    fields = {}

    def collect_fields(node):
        fields.update({name: set(value) for name, value in node.items() if name in EXPORTED_FIELDS})
        return node

    for file in fixtures.glob("conversions-1-*/*/policy.safetensors"):
        content = file.read_bytes()
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        json.loads(header["__metadata__"][PACKAGE], object_hook=collect_fields)
    assert fields == EXPORTED_FIELDS
