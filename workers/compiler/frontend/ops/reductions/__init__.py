"""Lowerings of the ops that reduce dimensions or windows with a region of their own. Start with `reduce.py`."""
