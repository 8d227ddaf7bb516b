"""Makes the user's modules importable, and runs Python config files."""

import ast
import os
import sys
import traceback
import types
from pathlib import Path
from typing import Any

from rllib_restore_fix.constants import CONFIG_SCRIPT_ATTRIBUTE
from rllib_restore_fix.errors import ConfigError, describe_error
from rllib_restore_fix.storage.stored_checkpoint import StoredCheckpoint

_SCRIPT_MODULE = "__main__"


def add_import_paths(*directories: Path) -> None:
    """Make the modules in `directories` and in the working directory importable, here and in Ray's workers."""
    paths = [*map(str, directories), os.getcwd()]
    sys.path += [path for path in dict.fromkeys(paths) if path not in sys.path]
    known_paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, dict.fromkeys([*known_paths, *paths])))


def add_stored_import_paths(checkpoint: StoredCheckpoint) -> None:
    """Make the modules importable that were when `checkpoint` was saved. Those in the working directory come first."""
    stored_paths = checkpoint.manifest.info.get("code", {}).get("import_paths", []) if checkpoint.manifest else []
    paths = [path for stored in stored_paths if (path := _relocate_path(Path(stored), checkpoint))]
    add_import_paths(Path.cwd(), *paths)


def find_stored_config_script(checkpoint: StoredCheckpoint) -> Path | None:
    """Return the Python config file from which `checkpoint` was trained, if there was one and it still exists."""
    stored = checkpoint.manifest and checkpoint.manifest.info.get("code", {}).get("config_script")
    return _relocate_path(Path(stored), checkpoint) if stored else None


def _relocate_path(path: Path, checkpoint: StoredCheckpoint) -> Path | None:
    """Return `path`, or its counterpart if the project that contains it and the checkpoint has moved, or None."""
    if os.path.exists(path):
        return path
    ancestors = Path(checkpoint.location.path).parents if checkpoint.location.is_local else ()
    for ancestor in ancestors:
        for index, name in enumerate(path.parts):
            if name == ancestor.name and os.path.exists(moved := ancestor.joinpath(*path.parts[index + 1 :])):
                return moved
    return None


class _MainGuardRemover(ast.NodeTransformer):
    """Makes every comparison of `__name__` with "__main__" behave as in an imported module."""

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        operands = [node.left, *node.comparators]
        if any(isinstance(operand, ast.Name) and operand.id == "__name__" for operand in operands):
            for constant in ast.walk(node):
                if isinstance(constant, ast.Constant) and constant.value == _SCRIPT_MODULE:
                    constant.value = ""
        return self.generic_visit(node)


def run_config_script(file: Path) -> dict[str, Any]:
    """Run `file` without arguments and without its `if __name__ == "__main__"` block, and return its globals.

    It becomes the main module, as if Python had started it. Its classes then reach Ray's workers by value, and a
    resume finds their current code.

    Raises:
        ConfigError: The file cannot be read, or it raises an exception.
    """
    path = str(file.resolve())
    try:
        source = file.read_bytes()
    except OSError as error:
        raise ConfigError(f"Cannot read {file}: {error.strerror}.") from error
    add_import_paths(Path(path).parent)
    module = types.ModuleType(_SCRIPT_MODULE)
    vars(module).update({"__file__": path, CONFIG_SCRIPT_ATTRIBUTE: path})
    previous_module, previous_arguments = sys.modules[_SCRIPT_MODULE], sys.argv
    sys.modules[_SCRIPT_MODULE], sys.argv = module, [path]
    try:
        exec(compile(_MainGuardRemover().visit(ast.parse(source, path)), path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        sys.modules[_SCRIPT_MODULE] = previous_module
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
        position = f", line {lines[-1]}," if lines else ""
        raise ConfigError(f"{file}{position} raised {describe_error(error)}") from error
    finally:
        sys.argv = previous_arguments
    return vars(module)
