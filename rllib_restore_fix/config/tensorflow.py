"""Checks that RLlib can use the installed TensorFlow, if a config selects it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ray.rllib.utils.framework import try_import_tf

from rllib_restore_fix.errors import ConfigError

if TYPE_CHECKING:
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig


def require_usable_tensorflow(config: AlgorithmConfig | Mapping[str, Any]) -> None:
    """Raise `ConfigError` if `config` selects TensorFlow, and TensorFlow is not installed or uses Keras 3."""
    if config.get("framework") not in ("tf", "tf2"):
        return
    tf1, tf, _ = try_import_tf()
    if tf1 is None:
        raise ConfigError("This config uses TensorFlow, which is not installed. Install this package's extra [tf].")
    # Keras 3 has no backend module with sessions, which RLlib's models need.
    if not hasattr(tf.keras.backend, "get_value") or hasattr(tf.keras, "ops"):
        raise ConfigError(
            "RLlib needs Keras 2, but TensorFlow has loaded Keras 3. Run `pip install tf-keras`, and set "
            "TF_USE_LEGACY_KERAS=1 in the environment before Python starts, on every node."
        )


def prepare_tensorflow(config: AlgorithmConfig | Mapping[str, Any]) -> None:
    """Check TensorFlow and enable eager mode for "tf2", as an `Algorithm` does before it builds its networks."""
    require_usable_tensorflow(config)
    if config.get("framework") == "tf2" and not (tf1 := try_import_tf()[0]).executing_eagerly():
        tf1.enable_eager_execution()
