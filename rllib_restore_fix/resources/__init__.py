"""Cluster queries, resource requests, and scaling a config down."""
