"""Runs two of the built kernels: python use.py OUTPUT_FOLDER"""

import sys
from pathlib import Path

import numpy as np

import farm

built = Path(sys.argv[1])
x = np.linspace(-2, 2, 5, dtype=np.float32)

swish = farm.load(built / "swish")
print(f"swish on {swish.target}:", swish(x))

saxpy = farm.load(built / "saxpy")
print(f"saxpy on {saxpy.target}:", saxpy(2.0, x, np.ones_like(x)))
