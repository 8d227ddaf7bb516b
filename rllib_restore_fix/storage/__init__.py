"""Atomic commits, manifests and chunk files on any filesystem. Imports neither RLlib nor a deep-learning framework."""
