"""The lowering of each op of a legalized program into the graph. `table.py` lists them all: start there.

A lowering is a function from a `TensorOp` to a node for each result. It checks its operands' shapes, and then says how
to compute one element of a result, using `graph/builder.py`. One lowering serves static and dynamic shapes, and every
target.

To add an op that is not elementwise:

1. Write its lowering in the folder of its family. `reverse` in `movement/slices.py` is a short one to copy.
2. Add its name to `table.py`. The `legalize` stage accepts whatever is listed there.
3. For a TensorFlow op, also give it a policy in `frontend/tiers.py`, for the partitioner and the JIT.

An elementwise op needs no lowering here, only a rule in `frontend/scalar/`: they all arrive as `farm.map`.
"""
