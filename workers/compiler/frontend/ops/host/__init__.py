"""Lowerings of the ops that the host program runs: control flow, shape arithmetic, and calls of the user's code."""
