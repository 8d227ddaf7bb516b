"""Type handlers and pickling."""
