"""`CheckpointManager`, and the policies for saving and retention that it shares with Tune and the command line."""
