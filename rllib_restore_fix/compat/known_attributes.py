"""The attributes that the newest tested Ray assigns. A later release's other attributes are saved as user state.

`known_attributes.txt` has that Ray's version, then a line for each module: its name and the attributes that it assigns.
"""

import functools
from importlib import resources

import ray
from packaging.version import Version

RECORD_FILE = resources.files("rllib_restore_fix.compat") / "known_attributes.txt"


@functools.cache
def read_known_attributes() -> dict[str, frozenset[str]] | None:
    """Return the attribute names by module, or None up to that Ray, all of whose attributes the package knows."""
    version, *lines = RECORD_FILE.read_text().splitlines()
    if Version(version) >= Version(ray.__version__):
        return None
    return {module_name: frozenset(names) for module_name, *names in map(str.split, lines)}
