"""Runs a build for a command or a program, in this process or on a server, and writes its results."""
