"""One module for each command, or group of commands, which `api.cli.main` registers.

A command's docstring is its --help text.
"""
