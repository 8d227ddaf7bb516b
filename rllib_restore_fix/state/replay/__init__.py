"""Capture and restore of replay buffers."""
