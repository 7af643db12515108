"""Pools of workers, on this machine or on Ray, and the work that one worker does."""
