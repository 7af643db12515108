"""Reads a user's project: its manifest, its templates and its partitioned graphs."""
