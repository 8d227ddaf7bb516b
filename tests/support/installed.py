"""The installed Ray version and optional libraries."""

from importlib.metadata import version
from importlib.util import find_spec

RAY = version("ray").rpartition(".")[0]
RAY_MINOR = int(RAY.partition(".")[2])
IS_OLD_RAY = RAY_MINOR < 39
"""Whether the package supports only the Policy stack and the TensorFlow DreamerV3."""
IS_NEWEST_RAY = RAY_MINOR >= 61
HAS_TENSORFLOW = find_spec("tensorflow") is not None
HAS_TENSORFLOW_DREAMER = RAY_MINOR < 49
HAS_SEARCHERS = find_spec("zoopt") is not None
