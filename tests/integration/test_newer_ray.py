"""The package on a simulated next release: a copy of Ray with a higher version and with other attributes."""

import os
import shutil
from pathlib import Path

import pytest
import ray
from support import policy_scenarios, scenarios
from support.installed import IS_NEWEST_RAY, RAY_MINOR
from support.processes import run_in_new_process
from support.training import build_algorithm, train_and_save, train_iterations

from rllib_restore_fix import RestoreError, from_checkpoint
from rllib_restore_fix.state.user.rllib_objects import get_unknown_attributes, iter_rllib_objects

pytestmark = pytest.mark.skipif(not IS_NEWEST_RAY, reason="Only the newest Ray has an untested successor.")

NEXT_VERSION = f"2.{RAY_MINOR + 1}.0"
# Each changes the loss: a tensor and a number on a Learner, and a number on an object inside it.
LEARNER_ADDITION = """

_compute_loss = PPOTorchLearner.compute_loss_for_module


def _compute_scaled_loss(self, **kwargs):
    loss = _compute_loss(self, **kwargs)
    self._loss_average = 0.5 * getattr(self, "_loss_average", torch.ones(())) + 0.5 * loss.detach().abs()
    self._loss_count = getattr(self, "_loss_count", 0) + 1
    return loss / self._loss_average * (1 + self._loss_count % 5) * (1 + self._learner_connector.count_call() % 7)


PPOTorchLearner.compute_loss_for_module = _compute_scaled_loss
"""
PIPELINE_ADDITION = """

def _count_call(self):
    self._call_count = getattr(self, "_call_count", 0) + 1
    return self._call_count


ConnectorPipelineV2.count_call = _count_call
"""
EDITS = {
    "_version.py": lambda source: source.replace(ray.__version__, NEXT_VERSION),
    "rllib/policy/torch_mixins.py": lambda source: source.replace("self.kl_coeff", "self.kl_weight"),
    "rllib/algorithms/ppo/ppo_torch_policy.py": lambda source: source.replace("self.kl_coeff", "self.kl_weight"),
    "rllib/algorithms/ppo/torch/ppo_torch_learner.py": lambda source: source + LEARNER_ADDITION,
    "rllib/connectors/connector_pipeline_v2.py": lambda source: source + PIPELINE_ADDITION,
}


def copy_ray_with_edits(directory):
    shutil.copytree(Path(ray.__file__).parent, directory / "ray", copy_function=os.symlink)
    for name, edit_source in EDITS.items():
        file = directory / "ray" / name
        source = file.read_text()
        # They are symbolic links to the installed files.
        for link in (file, *file.parent.glob(f"__pycache__/{file.stem}.*")):
            link.unlink()
        file.write_text(edit_source(source))


def train_on_both_stacks(directory):
    assert ray.__version__ == NEXT_VERSION
    config = policy_scenarios.make_ppo_config()
    config.algo_class(config).train()
    with pytest.raises(RestoreError) as error:
        build_algorithm(policy_scenarios.make_ppo_config())
    algorithm = train_and_save(scenarios.make_ppo_config(), directory, iterations=2)
    workers = algorithm, algorithm.env_runner, algorithm.learner_group._learner
    classes = {type(component) for worker in workers for _, component in iter_rllib_objects(worker)}
    assert set().union(*map(get_unknown_attributes, classes)) == {"_loss_average", "_loss_count", "_call_count"}
    return str(error.value), train_iterations(algorithm, 2)


def resume_with_and_without_user_state(directory):
    resumed = train_iterations(from_checkpoint(directory, strict=True), 2)
    return resumed, train_iterations(from_checkpoint(directory, skip=["user_state"]), 2)


@pytest.fixture(scope="module")
def next_release(tmp_path_factory):
    directory = tmp_path_factory.mktemp("next_release")
    copy_ray_with_edits(directory)
    search_path = os.pathsep.join([str(directory), os.environ["PYTHONPATH"]])
    message, iterations = run_in_new_process(train_on_both_stacks, directory / "checkpoint", PYTHONPATH=search_path)
    return directory / "checkpoint", search_path, message, iterations


def test_a_renamed_attribute_is_named_when_the_algorithm_is_built(next_release):
    assert f"Ray {NEXT_VERSION} no longer has KLCoeffMixin.kl_coeff, so" in next_release[2]


def test_unknown_changing_attributes_are_restored_as_user_state(next_release):
    checkpoint, search_path, _, expected = next_release
    resumed, incomplete = run_in_new_process(resume_with_and_without_user_state, checkpoint, PYTHONPATH=search_path)
    assert resumed == expected != incomplete
