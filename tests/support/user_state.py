"""Saves and restores the user state of plain objects and environments, without an algorithm."""

from types import SimpleNamespace

from rllib_restore_fix.serialization.bundle import Bundle, read_bundle
from rllib_restore_fix.state.codec.type_handlers import CODEC
from rllib_restore_fix.state.core.part import RestoreContext, SaveContext
from rllib_restore_fix.state.environments.continuation import Continuation, check_envs, restore_envs
from rllib_restore_fix.state.environments.snapshot import capture_env
from rllib_restore_fix.state.user.process import ProcessState, WorkerObjects
from rllib_restore_fix.state.user.restore import WorkerRestore, apply_user_state
from rllib_restore_fix.state.user.roots import Root

ROLE = "env_runner"
RUNNER = SimpleNamespace(config=SimpleNamespace(in_evaluation=False))


class Process:
    """The objects of one worker, with their baseline recorded as an algorithm does after construction."""

    def __init__(self, *envs, **objects):
        self.envs, self.save_losses = list(envs), {}
        roots = {name: Root(value) for name, value in objects.items()}
        self.state = ProcessState({ROLE: lambda: WorkerObjects(roots, {}, self.envs)})
        self.state.record_baseline()

    def save(self):
        """Return the encoded state. The losses that the save announces are in `save_losses`."""
        context = SaveContext()
        values = {
            "envs": [capture_env(env, context) for env in self.envs],
            "user": self.state.capture_worker(ROLE, context.record_loss),
        }
        self.save_losses = context.lost
        return Bundle.encode(values, CODEC).to_bytes()

    def restore(self, encoded, is_rollback=False, is_same_worker=True):
        """Return the losses, the changed constants, and whether the open episodes resume."""
        saved = read_bundle(encoded, CODEC)[0]
        restore = WorkerRestore(self.state, ROLE, saved["user"], is_same_worker)
        context = RestoreContext(user_state=restore, is_same_worker=is_same_worker)
        outcome = SimpleNamespace(lost=context.lost, resumes=False)
        restore.check_objects(context.record_loss)
        if self.envs:
            check_envs(RUNNER, self.envs, saved["envs"], context)
        outcome.changes = restore.find_new_constants(includes_envs="env" not in context.lost)
        if self.envs:
            continuation = restore_envs(
                RUNNER, self.envs, saved["envs"], context, lambda: setattr(outcome, "resumes", False)
            )
            outcome.resumes = continuation is Continuation.RESUME
        apply_user_state(self.state, [restore], context.record_loss, is_rollback)
        return outcome
