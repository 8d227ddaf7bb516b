"""Opens, builds, saves and restores checkpoints of an Algorithm."""
