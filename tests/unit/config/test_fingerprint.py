"""Fingerprints of settings."""

import functools

from support.scenarios import make_ppo_config

from rllib_restore_fix.config.fingerprint import fingerprint_settings


def fingerprint_env_setting(value):
    return fingerprint_settings(make_ppo_config(env_config={"setting": value}))["env_config"]["setting"]


def test_partial_is_named_after_its_type():
    """From Python 3.14 on, `inspect.isroutine` accepts a partial, which has no `__name__`."""
    assert fingerprint_env_setting(functools.partial(round, ndigits=1)).startswith("partial #")


def test_partial_fingerprint_depends_on_arguments_and_not_on_identity():
    first, equal, different = (fingerprint_env_setting(functools.partial(round, ndigits=n)) for n in (1, 1, 2))
    assert first == equal != different


def test_function_is_named_after_itself():
    assert fingerprint_env_setting(fingerprint_env_setting).startswith("fingerprint_env_setting #")
