"""Tests whether a restore loses state, independently of this package's own list of what to save."""
