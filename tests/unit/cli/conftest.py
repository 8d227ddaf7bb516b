import os
import sys

import pytest


@pytest.fixture(autouse=True)
def restore_import_state(monkeypatch):
    """Reading a config file extends the import paths, and a Python file becomes the main module."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PYTHONPATH", os.environ["PYTHONPATH"])
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
