"""Runs a build for a command or a program, and delivers its results.

Start with `farm_protocol.py`. `embedded_farm.py` implements it in this process, and `client/remote_farm.py` on a
server. `delivery.py` reads the results of either, and writes the output folders.
"""
