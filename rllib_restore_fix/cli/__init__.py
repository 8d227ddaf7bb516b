"""The `rllib-restore` command."""
