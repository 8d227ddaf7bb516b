"""Loads a trained policy to compute actions without a cluster or an environment."""
