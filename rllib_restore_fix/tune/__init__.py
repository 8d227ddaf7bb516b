"""Ray Tune integration: a callback that makes checkpoints full-state, and a Tuner that resumes experiments exactly."""
