"""The parts from which the schedules with matrix instructions are built. A tile of an operand travels like this:

    global memory --copies.py--> swizzled shared memory --fragments.py--> registers --> matrix instructions

`operands.py` finds out how an operand lies in memory, `shared.py` has the swizzle, and `pipeline.py` overlaps the
copies with the arithmetic. `sums.py` holds the results, and passes them to an epilogue.

Both operands of a matmul are treated alike. Each has the axis "k", and an *outer* axis: M on the left, N on the right.
"""
