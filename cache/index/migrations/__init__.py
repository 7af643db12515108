"""Alembic's migrations of the index. `versions/` has one script for each revision, and a released one never changes."""
