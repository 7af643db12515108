"""Lowerings of the ops that move elements about. All but scatter and sort are lazy, and fuse into their readers."""
