"""Emulation: a real target's final code, translated so that it runs on the simulator with all its checks."""
