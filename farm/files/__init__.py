"""Writes files and folders so that an interruption leaves either the old contents or the new."""
