"""What a CI pipeline asks of a build beyond its files."""
