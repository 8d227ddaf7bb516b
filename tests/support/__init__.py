"""Code that the test tiers share. It is on the PYTHONPATH of every process that a test starts."""
