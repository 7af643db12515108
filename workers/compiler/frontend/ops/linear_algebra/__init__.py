"""Lowerings of dots, convolutions, Fourier transforms and solvers. Start with `contraction.py`."""
