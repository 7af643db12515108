"""The `specialize` stage: the front end lowers a legalized program into a graph, and fusion forms its kernels.

`frontend/specialize.py` shows the IR that comes out.
"""

from workers.compiler.frontend.graph.settings import SpecializeSettings
from workers.compiler.frontend.specialize import lower_program
from workers.compiler.fusion.grouping import GreedyFuser
from workers.compiler.ir.program import Program


def specialize(legalized: Program, settings: SpecializeSettings) -> Program:
    return lower_program(legalized, settings, lambda shapes: GreedyFuser(shapes, settings))
