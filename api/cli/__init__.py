"""The `farm` command. Each command imports what it needs when it runs, so that a warm build starts quickly."""
