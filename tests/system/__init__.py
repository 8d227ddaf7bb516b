"""Slow tests that only `scripts/test --all` runs."""
