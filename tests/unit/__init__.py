"""Tests that start no Ray cluster."""
