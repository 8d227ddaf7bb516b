"""Safetensors exports and an upgraded SAC, as released code wrote them."""

import numpy as np
import pytest
from support.released import (
    STACKS,
    TOLERANCE,
    assert_continues_exactly,
    get_fixture_directory,
    list_archives,
    list_current_archives,
)

from rllib_restore_fix import from_checkpoint, import_policy, load_policy, read_checkpoint


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("archive", list_current_archives("conversions"))
def test_export_computes_recorded_actions(fixtures, archive, stack):
    directory = get_fixture_directory(fixtures, archive) / stack
    expected = np.load(directory / "expected.npz")
    actions = load_policy(directory / "policy.safetensors").act(expected["observations"])
    np.testing.assert_allclose(actions, expected["actions"], rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("archive", list_archives("conversions"))
def test_export_has_values_of_its_source_checkpoint(fixtures, archive, stack):
    directory = get_fixture_directory(fixtures, archive) / stack
    export, source = read_checkpoint(directory / "policy.safetensors"), read_checkpoint(directory / "checkpoint")
    assert (export.algorithm, export.iteration) == ("SAC", 2)
    for name in ("ray_version", "counters", "config", "code", "connectors", "agent_spaces"):
        assert repr(getattr(export, name)) == repr(getattr(source, name)), name
    assert bool(export.connectors) == (stack == "learner_stack")

    exported_policy, source_policy = export.policies["default_policy"], source.policies["default_policy"]
    for name in ("dialect", "weights", "observation_space", "action_space", "config", "counters", "untrained"):
        np.testing.assert_equal(getattr(exported_policy, name), getattr(source_policy, name), err_msg=name)
    (exported_filter,), (source_filter,) = exported_policy.filters.values(), source_policy.filters.values()
    for name in ("demean", "destd", "clip"):
        assert getattr(exported_filter, name) == getattr(source_filter, name), name
    assert exported_filter.statistics[0].count >= 24
    for name in ("count", "mean", "squares"):
        np.testing.assert_equal(
            getattr(exported_filter.statistics[0], name), getattr(source_filter.statistics[0], name)
        )


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("archive", list_current_archives("conversions"))
def test_export_is_imported_into_training(fixtures, archive, stack, tmp_path):
    directory = get_fixture_directory(fixtures, archive) / stack
    algorithm = from_checkpoint(directory / "checkpoint", strict=True)
    algorithm.train()
    import_policy(algorithm, directory / "policy.safetensors")
    algorithm.save(tmp_path / "imported")
    expected = np.load(directory / "expected.npz")
    actions = load_policy(tmp_path / "imported").act(expected["observations"])
    np.testing.assert_allclose(actions, expected["actions"], rtol=0, atol=TOLERANCE)
    assert algorithm.train()["training_iteration"] == 4


@pytest.mark.parametrize("archive", list_current_archives("conversions"))
def test_upgraded_sac_resumes_exactly(fixtures, archive, tmp_path):
    directory = get_fixture_directory(fixtures, archive) / "upgraded_sac"
    algorithm = from_checkpoint(directory / "checkpoint", strict=True)
    assert algorithm.config.rl_module_spec.catalog_class.__name__ == "JointCriticCatalog"
    assert algorithm.restore_report.changes == []
    assert_continues_exactly(algorithm, directory, tmp_path)
