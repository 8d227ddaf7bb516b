"""Overrides, setting aliases, fingerprints and validation of an `AlgorithmConfig`."""
