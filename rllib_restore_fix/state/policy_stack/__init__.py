"""The state of the Policy stack: Policies in RolloutWorkers."""
