"""Launches a softmax that `farm build -o out` has built. Without a GPU, give --emulate to both."""

import sys

import numpy as np

import farm

softmax = farm.load("out/softmax-T=fp32-BLOCK=256", emulate="--emulate" in sys.argv)
x = np.random.default_rng(0).standard_normal((5, 200), np.float32)
y = np.empty_like(x)
# The manifest has given the grid, and Triton has fixed the block.
softmax.launch(None, None, x, y, *x.shape)
print(y.sum(axis=1).round(4))
