"""The interfaces that all kinds of state share."""
