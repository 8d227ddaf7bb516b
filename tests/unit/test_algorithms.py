"""The exported algorithm classes."""

import pytest

import rllib_restore_fix
from rllib_restore_fix import restorable


@pytest.mark.parametrize("name", rllib_restore_fix.ALGORITHM_NAMES)
def test_each_algorithm_has_restorable_class(name):
    cls = getattr(rllib_restore_fix, f"Restorable{name}")
    assert cls.__bases__[0].__name__ == name
    assert restorable(cls.__bases__[0]) is restorable(cls) is cls
