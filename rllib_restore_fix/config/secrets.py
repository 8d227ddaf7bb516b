"""Keeps the secrets in a config out of error messages and reports."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.policy.policy import PolicySpec

from rllib_restore_fix.redaction import is_secret_key, redact, redact_known_secrets


def redact_setting(value: object, key_path: Iterable[Hashable]) -> object:
    """Return a copy of `value` without secrets. If any key in `key_path` is secret-like, all of `value` is secret."""
    return redact(value, next(filter(is_secret_key, key_path), None))


def redact_config_values(text: str, config: AlgorithmConfig) -> str:
    """Return `text` without URI credentials, and without the values that `config` has under secret-like keys.

    This is for RLlib's messages, which may quote a value without its key.
    """
    return redact_known_secrets(text, config, (AlgorithmConfig, PolicySpec))
