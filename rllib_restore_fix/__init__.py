"""Exact, crash-safe checkpoints for Ray RLlib."""

from importlib import import_module
from typing import TYPE_CHECKING

from rllib_restore_fix._version import __version__ as __version__
from rllib_restore_fix.constants import ALGORITHM_NAMES
from rllib_restore_fix.errors import (
    ConfigError,
    CorruptCheckpointError,
    NoCheckpointError,
    RestoreError,
    SaveError,
    UnavailableAlgorithmError,
)
from rllib_restore_fix.protocol import CheckpointAttributes
from rllib_restore_fix.report import Change, RestoreReport

if TYPE_CHECKING:
    from rllib_restore_fix.algorithms import (
        RestorableAPPO,
        RestorableBC,
        RestorableCQL,
        RestorableDQN,
        RestorableDreamerV3,
        RestorableIMPALA,
        RestorableIQL,
        RestorableMARWIL,
        RestorablePPO,
        RestorableSAC,
        RestorableTQC,
        from_checkpoint,
        restorable,
    )
    from rllib_restore_fix.audit.report import AuditReport
    from rllib_restore_fix.audit.runner import audit_resume
    from rllib_restore_fix.formats.discovery import read_checkpoint, read_weights
    from rllib_restore_fix.inference.policy import LoadedPolicy, load_policy
    from rllib_restore_fix.manager.manager import CheckpointManager
    from rllib_restore_fix.state.policy_stack.mixins import FullStateTFPolicy, FullStateTorchPolicy, restorable_policy
    from rllib_restore_fix.transfer.importing import import_policy
    from rllib_restore_fix.tune.callback import FullStateCallback
    from rllib_restore_fix.tune.tuner import Tuner

__all__ = [
    "AuditReport",
    "Change",
    "CheckpointAttributes",
    "CheckpointManager",
    "ConfigError",
    "CorruptCheckpointError",
    "FullStateCallback",
    "FullStateTFPolicy",
    "FullStateTorchPolicy",
    "LoadedPolicy",
    "NoCheckpointError",
    "RestorableAPPO",
    "RestorableBC",
    "RestorableCQL",
    "RestorableDQN",
    "RestorableDreamerV3",
    "RestorableIMPALA",
    "RestorableIQL",
    "RestorableMARWIL",
    "RestorablePPO",
    "RestorableSAC",
    "RestorableTQC",
    "RestoreError",
    "RestoreReport",
    "SaveError",
    "Tuner",
    "audit_resume",
    "from_checkpoint",
    "import_policy",
    "load_policy",
    "read_checkpoint",
    "read_weights",
    "restorable",
    "restorable_policy",
]

# Imported on first use, because RLlib takes seconds to import and `rllib-restore inspect` does not need it.
_LAZY_EXPORT_MODULES = {
    **{f"Restorable{name}": "algorithms" for name in ALGORITHM_NAMES},
    "restorable": "algorithms",
    "from_checkpoint": "algorithms",
    "CheckpointManager": "manager.manager",
    "FullStateTorchPolicy": "state.policy_stack.mixins",
    "FullStateTFPolicy": "state.policy_stack.mixins",
    "restorable_policy": "state.policy_stack.mixins",
    "import_policy": "transfer.importing",
    "load_policy": "inference.policy",
    "LoadedPolicy": "inference.policy",
    "read_checkpoint": "formats.discovery",
    "read_weights": "formats.discovery",
    "audit_resume": "audit.runner",
    "AuditReport": "audit.report",
    "FullStateCallback": "tune.callback",
    "Tuner": "tune.tuner",
}


def _import_export(name: str) -> object:
    module_name = _LAZY_EXPORT_MODULES[name]
    if module_name != "formats.discovery":
        # `compat` rejects an unsupported Ray version, on which the other modules might fail to import.
        import_module(f"{__name__}.compat")
    return getattr(import_module(f"{__name__}.{module_name}"), name)


def _is_available(name: str) -> bool:
    """Return False for a `Restorable` class whose algorithm the installed Ray lacks."""
    if name.removeprefix("Restorable") in ALGORITHM_NAMES:
        try:
            _import_export(name)
        except ConfigError:
            return False
    return True


def _is_called_by_from_import() -> bool:
    from rllib_restore_fix.compat.frames import find_frame

    caller = find_frame(lambda frame: frame.f_globals is not globals())
    return caller is not None and caller.f_code.co_name == "_handle_fromlist"


# Hidden from type checkers, which would otherwise accept any name, including a misspelled one.
if not TYPE_CHECKING:
    # At run time `__getattr__` provides `__all__`, so that `import *` omits algorithms that this Ray lacks.
    _EXPORTED_NAMES = globals().pop("__all__")

    def __getattr__(name: str) -> object:
        if name == "__all__":
            return list(filter(_is_available, _EXPORTED_NAMES))
        if name not in _LAZY_EXPORT_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            return _import_export(name)
        except ConfigError as error:
            # `hasattr` needs an AttributeError, but `from ... import` would discard the message of one.
            if _is_called_by_from_import():
                raise
            raise UnavailableAlgorithmError(str(error)) from error

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY_EXPORT_MODULES})
