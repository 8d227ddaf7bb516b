"""Incremental storage of replay buffers: a save writes only the chunks whose data changed since the previous save."""
