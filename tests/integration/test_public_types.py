"""A user's script that calls the documented API passes `mypy --strict`, and a misspelled import fails it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import rllib_restore_fix
from rllib_restore_fix.constants import ALGORITHM_NAMES

pytest.importorskip("mypy")

REPOSITORY = Path(__file__).parents[2]
# Strictness options are part of each module's cache key, so sharing the project's cache would invalidate both.
CACHE_DIRECTORY = REPOSITORY / ".mypy_cache" / "public_types"

# As for an installed package, errors in imported modules are not reported. mypy hangs on `gymnasium.wrappers`, and
# the other skipped modules only add time.
MYPY_CONFIG = """
[mypy]
follow_imports = silent

[mypy-gymnasium.wrappers.*,ray.autoscaler.*,ray.data.*,pyarrow.*,pandas.*,scipy.*,matplotlib.*,mujoco.*,ale_py.*]
follow_imports = skip
follow_imports_for_stubs = true

[mypy-cv2.*,pygame.*,torch._dynamo.*,torch._inductor.*,sympy.*]
follow_imports = skip
follow_imports_for_stubs = true
"""

VALID_SCRIPT = """
from pathlib import Path
from typing import Any, assert_type

import numpy as np
from ray import tune
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.sac import SAC
from ray.rllib.algorithms.sac.sac_torch_policy import SACTorchPolicy
from ray.rllib.callbacks.callbacks import RLlibCallback

from rllib_restore_fix import (
    AuditReport, Change, CheckpointAttributes, CheckpointManager, FullStateCallback, LoadedPolicy, NoCheckpointError,
    RestorablePPO,
    RestoreError, RestoreReport, Tuner, audit_resume, from_checkpoint, import_policy, load_policy, read_checkpoint,
    read_weights, restorable, restorable_policy,
)


class Curriculum(CheckpointAttributes, RLlibCallback):
    checkpoint_attributes = ("level",)
    level = 0


class MyPPO(RestorablePPO):
    level = 0

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        super().save_checkpoint(checkpoint_dir)
        Path(checkpoint_dir, "level").write_text(str(self.level))

    # Ray's Trainable and Algorithm declare incompatible types for this parameter.
    def load_checkpoint(self, checkpoint_dir: Any) -> None:
        super().load_checkpoint(checkpoint_dir)
        self.level = int(Path(checkpoint_dir, "level").read_text())


def train_with_manager(config: AlgorithmConfig) -> None:
    with CheckpointManager("runs/ppo", keep_best=1, metric="score", every=5) as manager:
        algorithm = assert_type(manager.restore_or_create(config, algorithm_class=MyPPO), MyPPO)
        while not manager.should_stop:
            manager.save(algorithm, algorithm.train())
    assert_type(manager.best_checkpoint, str | None)
    manager.restore_or_create(config).save_async("ckpt").result()


def train_and_resume(config: AlgorithmConfig) -> None:
    algo = MyPPO(config)
    print(algo.train()["training_iteration"])
    assert_type(algo.iteration, int)
    algo.restore(algo.save(), skip=["replay_buffer"], strict=True)
    algo.save(Path("ckpt"))
    algo.restore_from_path(algo.save_to_path("s3://bucket/ckpt"))
    assert_type(import_policy(algo, "ckpt", policy_id=None, source_id=None), RestoreReport)
    algo.stop()

    restored = MyPPO.from_checkpoint("ckpt", overrides={"lr": 1e-4}, fit=False)
    assert_type(restored, MyPPO)
    assert restored.restore_report is not None
    assert_type(restored.restore_report.exact, bool)
    assert_type(restored.restore_report.lost, dict[str, str])
    assert_type(restored.restore_report.changes, list[Change])
    try:
        from_checkpoint(Path("ckpt")).train()
    except NoCheckpointError as error:
        base_error: RestoreError = error
    assert_type(restorable(SAC), type[SAC])
    restorable_policy(SACTorchPolicy)


def run_experiment(config: AlgorithmConfig) -> None:
    run_config = tune.RunConfig(callbacks=[FullStateCallback()])
    Tuner.start_or_resume("SAC", param_space=config, run_config=run_config).fit()
    Tuner.restore("runs/sac", "SAC", overrides={"num_gpus": 0}, stop={"training_iteration": 500}).fit()
    report = audit_resume(config, before=1, after=1)
    assert_type(report, AuditReport)
    assert_type(report.exact, bool)


def run_inference() -> None:
    policy = load_policy("ckpt")
    assert_type(policy, LoadedPolicy)
    policy.reset()
    policy.act(np.zeros(3))
    print(read_weights("ckpt").keys(), read_checkpoint("ckpt").iteration)
"""

MISSPELLED_SCRIPT = """
from rllib_restore_fix import RestorablePOP
from rllib_restore_fix.algorithms import RestorableSCA
"""


def make_exports_script():
    """Return a script that reveals the type of every export, and subclasses and builds every `Restorable` class."""
    lines = ["from ray.rllib.algorithms.algorithm_config import AlgorithmConfig", "import rllib_restore_fix"]
    lines.append("config: AlgorithmConfig")
    lines += [f"reveal_type(rllib_restore_fix.{name})" for name in rllib_restore_fix.__all__]
    for name in ALGORITHM_NAMES:
        lines += [f"class My{name}(rllib_restore_fix.Restorable{name}): ...", f"My{name}(config).train()"]
    return "\n".join(lines)


@pytest.fixture(scope="module")
def mypy_messages(tmp_path_factory):
    """Run mypy once on all scripts, and return its messages by script name."""
    directory = tmp_path_factory.mktemp("user_project")
    scripts = {"valid.py": VALID_SCRIPT, "misspelled.py": MISSPELLED_SCRIPT, "exports.py": make_exports_script()}
    for name, content in {**scripts, "mypy.ini": MYPY_CONFIG}.items():
        (directory / name).write_text(content)
    result = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", "--cache-dir", CACHE_DIRECTORY, *scripts],
        cwd=directory,
        env=os.environ | {"MYPYPATH": str(REPOSITORY)},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert f"checked {len(scripts)} source files" in result.stdout, result.stdout + result.stderr
    return {name: [line for line in result.stdout.splitlines() if line.startswith(f"{name}:")] for name in scripts}


def test_a_script_that_uses_the_documented_api_passes(mypy_messages):
    assert mypy_messages["valid.py"] == []


def test_misspelled_imports_fail(mypy_messages):
    missing_names = re.findall(r'has no attribute "(\w+)"', "\n".join(mypy_messages["misspelled.py"]))
    assert missing_names == ["RestorablePOP", "RestorableSCA"]


def test_every_export_has_a_type(mypy_messages):
    messages = mypy_messages["exports.py"]
    assert [message for message in messages if "Revealed type" not in message] == []
    assert len(messages) == len(rllib_restore_fix.__all__)
    assert [message for message in messages if message.endswith('is "Any"')] == []
