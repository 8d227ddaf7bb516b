"""Settings under which Ray connects only to 127.0.0.1. Shared by the tests, the demo and the benchmarks."""

import atexit
import os
import shutil
import sys
import tempfile
from pathlib import Path


def confine_ray() -> None:
    """Call it before importing Ray. Child processes inherit the settings."""
    home = Path(tempfile.mkdtemp(prefix="rrf", dir="/tmp"))  # Short: Ray's socket paths have a length limit.
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    # Without this file, Ray queries the cloud metadata addresses to detect its provider.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ.pop("RAY_ADDRESS", None)
    # The setup scripts leave compiling to the first import. Without this, every one of Ray's workers would do it.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    os.environ.update(
        HOME=str(home),
        RAY_TMPDIR=str(home),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        AWS_EC2_METADATA_DISABLED="true",
        GLOO_SOCKET_IFNAME="lo0" if os.uname().sysname == "Darwin" else "lo",
        OMP_NUM_THREADS="1",
        RLLIB_TEST_NO_TF_IMPORT="1",
    )
