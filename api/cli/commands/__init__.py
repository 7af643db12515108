"""One module for each command, or group of commands. `api.cli.main` registers them."""
