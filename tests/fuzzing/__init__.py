"""Differential testing: random programs are run on the farm's targets and on XLA, and those that differ are shrunk.

Start with `command.py`. `generator.py` makes a program from a seed with the ops in `ops/`, `comparison.py` runs it, and
`shrinker.py` reduces one that fails.
"""
