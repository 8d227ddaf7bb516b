"""Capture and restore of environments."""
