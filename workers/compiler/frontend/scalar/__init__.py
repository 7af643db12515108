"""What elementwise ops compute for one element. Start with `expressions.py`.

A rule is a Python function on `Scalar`s, such as `lambda x: (x > 0).select(x, x * 0.2)`. Calling it emits StableHLO on
rank-0 tensors. `maps.py` turns a rule into a function of the module, and applies it to tensors with `farm.map`.

`tensorflow_rules.py` and `hlo_ops.py` list the elementwise ops of each dialect. `corrections.py`, `float8.py` and
`defined_arithmetic.py` cover the cases that MLIR's own lowerings get wrong or lack.
"""
