"""Rewrites `compat/known_attributes.txt` from the installed Ray, once the state parts cover its new attributes."""

from pathlib import Path

import ray

from rllib_restore_fix.compat.known_attributes import RECORD_FILE
from rllib_restore_fix.state.user.bytecode import get_stored_attributes

EXCLUDED_DIRECTORIES = {"examples", "tests", "tuned_examples"}


def format_record():
    root, lines = Path(ray.__file__).parent, [ray.__version__]
    for file in sorted([*root.glob("rllib/**/*.py"), *root.glob("tune/trainable/*.py")]):
        parts = file.relative_to(root.parent).with_suffix("").parts
        if EXCLUDED_DIRECTORIES.isdisjoint(parts):
            names = get_stored_attributes(compile(file.read_text(), file, "exec"))
            if names:
                lines.append(" ".join([".".join(parts).removesuffix(".__init__"), *sorted(names)]))
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    Path(RECORD_FILE).write_text(format_record())
