"""The installed Ray's version. Importing this module raises `RestoreError` if it is older than every supported one.

Only behaviour that cannot be probed is selected by version. `features.py` has the probes.
"""

import ray
from packaging.version import Version

from rllib_restore_fix.errors import RestoreError

RAY_VERSION = Version(ray.__version__).release[:2]
"""The major and minor version. A development build counts as the release that it precedes."""

if RAY_VERSION < (2, 7):
    raise RestoreError(f"rllib_restore_fix does not support Ray {ray.__version__}. Install 'ray[rllib,tune]>=2.7'.")
