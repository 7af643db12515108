"""The lowerings of each input dialect into `farm` ops. `table.py` joins them; `tensor.py` is a short example.

To add a dialect:

1. Write a module here with a `LOWERINGS` dict, from each op's name to a function that takes a `SourceOp` and returns
   the values of its results. Emit elementwise ops with `source.maps`, constants and shapes with `farm_ops`, and
   anything else with `deferred_ops.defer` and a lowering in `ops/`.
2. Add that module to `_DIALECTS` in `table.py`.

The parser accepts any dialect in MLIR's generic form, as it does TensorFlow's. Such ops are not verified, so their
lowerings must check them. A dialect's custom syntax needs its registration in `ir/contexts.py`.
"""
