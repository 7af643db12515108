"""What a CI pipeline asks of a build: `--cached-only`, `--check`, lock files and JUnit reports, one to a file."""
