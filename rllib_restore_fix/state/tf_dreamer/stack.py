"""The parts for each role of the TensorFlow DreamerV3, and its hooks."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from ray.rllib.algorithms.algorithm import Algorithm

from rllib_restore_fix import compat
from rllib_restore_fix.errors import ConfigError
from rllib_restore_fix.state.common.rng import RNG
from rllib_restore_fix.state.common.user_state import make_user_state_part
from rllib_restore_fix.state.core.part import Part
from rllib_restore_fix.state.core.stack import Stack
from rllib_restore_fix.state.core.workers import (
    ALGORITHM,
    EVAL_RUNNER,
    LEARNER,
    PRIMARY_LEARNER,
    RUNNER,
    Worker,
    WorkerId,
    call_on_workers,
)
from rllib_restore_fix.state.policy_stack.counters import ALGORITHM_COUNTERS
from rllib_restore_fix.state.policy_stack.rllib_files import write_algorithm_files
from rllib_restore_fix.state.policy_stack.tf_rng import TENSORFLOW_RNG
from rllib_restore_fix.state.policy_stack.user import ALGORITHM_STATE
from rllib_restore_fix.state.tf_dreamer.env import ENV
from rllib_restore_fix.state.tf_dreamer.metrics import COUNTERS, METRICS
from rllib_restore_fix.state.tf_dreamer.networks import OPTIMIZERS, WEIGHTS, get_module
from rllib_restore_fix.state.user.process import WorkerObjects
from rllib_restore_fix.state.user.worker_objects import list_worker_objects
from rllib_restore_fix.storage.location import read_directory, write_directory
from rllib_restore_fix.storage.rllib_paths import TF_LEARNER_DIRECTORY

if TYPE_CHECKING:
    from ray.rllib.core.learner.tf.tf_learner import TfLearner

_RUNNER_PARTS = (WEIGHTS, COUNTERS, METRICS, ENV, make_user_state_part(), RNG)


class TFDreamerStack(Stack):
    """The stack of the TensorFlow DreamerV3. Its algorithm shares most parts with the Policy stack."""

    primary_worker = PRIMARY_LEARNER
    parts: ClassVar[dict[str, tuple[Part[Any, Any], ...]]] = {
        ALGORITHM: (ALGORITHM_COUNTERS, METRICS, ALGORITHM_STATE, TENSORFLOW_RNG, RNG),
        LEARNER: (WEIGHTS, OPTIMIZERS, COUNTERS, METRICS, make_user_state_part(), RNG),
        RUNNER: _RUNNER_PARTS,
        EVAL_RUNNER: _RUNNER_PARTS,
    }

    def get_lifetime_steps(self, algorithm: Algorithm, unit: str = "env_steps") -> int:
        metrics = getattr(algorithm, "metrics", None)
        return (metrics and compat.get_lifetime_steps(metrics)) or super().get_lifetime_steps(algorithm, unit)

    def get_devices(self, worker: Worker, worker_id: WorkerId) -> dict[str, str]:
        module = get_module(worker)
        return {} if module is None else {worker_id.role: module.weights[0].device}

    def list_user_objects(self, worker: Worker, role: str) -> WorkerObjects:
        env = getattr(worker, "env", None) if role in (RUNNER, EVAL_RUNNER) else None
        return WorkerObjects(*list_worker_objects(worker, {}, {}), [] if env is None else [env])

    def write_rllib_files(self, algorithm: Algorithm, directory: Path, copies: object, **options: object) -> None:
        if hasattr(Algorithm, "save_to_path"):
            from rllib_restore_fix.state.learner_stack import rllib_files  # Older Ray cannot import it.

            rllib_files.write_rllib_files(algorithm, directory, None, **options)
            return
        if any(options.values()):
            raise ConfigError(f"This Ray's DreamerV3 does not support these save options: {', '.join(options)}.")
        state = algorithm.__getstate__()
        state.pop("worker", None)  # It is empty, and RLlib cannot load a checkpoint that contains it.
        write_algorithm_files(
            algorithm, directory, state, compat.find_symbol("ray.rllib.utils.checkpoints:CHECKPOINT_VERSION_LEARNER")
        )
        files = call_on_workers(algorithm, LEARNER, _serialize_learner, only=[PRIMARY_LEARNER])
        write_directory(directory / TF_LEARNER_DIRECTORY, files[PRIMARY_LEARNER])


def _serialize_learner(learner: "TfLearner", worker_id: WorkerId) -> dict[str, bytes]:
    """Return the contents of the learner's files by relative path. Its node may not share the driver's filesystem."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        learner.save_state(temporary_directory)
        return read_directory(Path(temporary_directory))


STACK = TFDreamerStack()
