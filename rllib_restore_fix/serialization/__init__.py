"""Columnar encoding of nested Python data."""
