"""A user's script that defines its classes itself, run twice."""

import subprocess
import sys

import pytest
from support.processes import build_environment

SCRIPT = """
import enum, sys
from support import envs, scenarios, training
from rllib_restore_fix import RestorablePPO, from_checkpoint

class Mode(enum.Enum):
    EASY, HARD = 0, 1

class ModalWalk(envs.Walk):
    checkpoint_attributes = (*envs.Walk.checkpoint_attributes, "mode")
    mode = Mode.HARD

    def step(self, action):
        self.bonus, self.mode = (5.0 if self.mode is Mode.EASY else 0.0), Mode.EASY
        return super().step(action)

class MyPPO(RestorablePPO):
    pass

step, directory = sys.argv[1:]
if step == "from_checkpoint":
    algorithm = from_checkpoint(directory)
else:
    algorithm = MyPPO(scenarios.make_ppo_config(ModalWalk).env_runners(num_env_runners=1))
assert type(algorithm) is MyPPO
if step == "save":
    algorithm.train()
    algorithm.save(directory)
elif step == "restore":
    algorithm.restore(directory)
print("result", training.train_iterations(algorithm, 1))
"""


@pytest.mark.slow
def test_saved_objects_are_instances_of_the_redefined_classes(cluster, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)

    def run_script(step):
        command = [sys.executable, tmp_path / "train.py", step, tmp_path / "checkpoint"]
        process = subprocess.run(command, env=build_environment(cluster), capture_output=True, text=True, timeout=300)
        assert process.returncode == 0, process.stderr[-3000:]
        return next(line for line in process.stdout.splitlines() if line.startswith("result"))

    assert run_script("save") == run_script("restore") == run_script("from_checkpoint")
