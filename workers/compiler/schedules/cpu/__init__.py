"""Schedules for CPUs: tiles, vectors and threads."""
