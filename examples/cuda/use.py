"""Launch one variant on the CPU. First: farm build examples/cuda -o out/cuda --emulate"""

import sys

import numpy as np

import farm

kernel = farm.load(f"{sys.argv[1]}/matmul-RELU=1-T=float-TILE=2", emulate=True)
m, n, k = 40, 50, 20
random = np.random.default_rng(0)
a, b = random.standard_normal((m, k), np.float32), random.standard_normal((k, n), np.float32)
c = np.empty((m, n), np.float32)
# A block computes 32 x 32 elements.
kernel.launch((2, 2), 256, a, b, c, m, n, k)
np.testing.assert_allclose(c, np.maximum(a @ b, 0), atol=1e-5)
print(f"{kernel} gives NumPy's values")
