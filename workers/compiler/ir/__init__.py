"""Helpers for reading and building MLIR, which every stage uses."""
