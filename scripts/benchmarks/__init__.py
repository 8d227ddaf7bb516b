"""The benchmarks. Run them through `scripts/benchmark`, or as modules with `scripts/` on the PYTHONPATH."""
