"""Tests on a real Ray cluster that `scripts/test` runs by default."""
