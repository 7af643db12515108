"""File system helpers: atomic changes to a file or to a folder, and a scratch folder that has room."""
