"""Finds a checkpoint, detects its layout, and reads it without running stored code."""
