"""Records where the user's code is, so that a command in another working directory can import it."""

import os
import sys

from rllib_restore_fix.constants import CONFIG_SCRIPT_ATTRIBUTE
from rllib_restore_fix.storage.manifest import CodeLocations


def find_code_locations() -> CodeLocations:
    """Return the entries of `sys.path` outside of the Python installation, and the Python config file, if any."""
    installation = tuple(os.path.join(prefix, "") for prefix in (sys.prefix, sys.base_prefix))
    paths = dict.fromkeys(os.path.abspath(path) for path in sys.path if isinstance(path, str))
    locations: CodeLocations = {
        "import_paths": [
            path
            for path in paths
            if "-packages" not in path and not path.startswith(tuple(f"{prefix}lib" for prefix in installation))
        ]
    }
    if config_script := getattr(sys.modules.get("__main__"), CONFIG_SCRIPT_ATTRIBUTE, None):
        locations["config_script"] = config_script
    return locations
