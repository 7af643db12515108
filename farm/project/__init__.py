"""Reads a user's project into a list of `Kernel`s. Start with `manifest.py`.

`templates.py` makes sources for TensorFlow ops, and the `partition` files cut a whole graph into kernels. The `toml`
files guard the parser and find the positions for error messages.
"""
