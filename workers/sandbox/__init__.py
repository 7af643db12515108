"""Runs the compiler in child processes, each with a deadline and a memory cap."""
