"""Differential testing: random programs are run on the farm's targets and on XLA, and those that differ are shrunk."""
