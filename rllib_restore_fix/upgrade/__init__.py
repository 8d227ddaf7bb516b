"""Translates the config of a checkpoint from another Ray or Python version for the installed versions."""
