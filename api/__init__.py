"""The ways in: the `farm` command and REST."""
