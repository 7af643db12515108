"""The legalize stage: rewrites a module in any input dialect into one function of `farm` ops. Start with `stage.py`.

Beside that function, the new module holds only the scalar bodies of its elementwise ops.

The `farm` ops are not a registered dialect; they exist only in MLIR's generic form. There are three groups:

- `farm.map` stands for every elementwise op. `scalar/maps.py` builds it.
- `farm.splat`, `farm.broadcast` and a few more describe constants and shapes. `farm_ops.py` lists them.
- Every other op keeps its name behind a prefix, as in `farm.stablehlo.reduce`, until the next stage knows its operands'
  shapes. `deferred_ops.py` makes those.

`inlining.py` walks the source, and hands each op to its lowering in `dialects/`.
"""
