"""The backends: one small class for each family of targets, which answers every question about that family.

Start with `backend.py`. Other code asks `target.backend`, and never tests which vendor a target is. The code that a
backend runs is in `workers/compiler/backends`, which only a compile process loads.
"""

from workers.spec.backends.amd import Amd
from workers.spec.backends.backend import Backend
from workers.spec.backends.cpu import Cpu
from workers.spec.backends.nvidia import NvidiaCubin, NvidiaPtx
from workers.spec.backends.simulator import Simulator

__all__ = ["BACKENDS", "Backend"]

# To add a backend, name it here. The key is the `kind` in its targets' rows.
BACKENDS: dict[str, Backend] = {each.kind: each() for each in (NvidiaCubin, NvidiaPtx, Amd, Cpu, Simulator)}
