"""The client's side of every language other than MLIR: a file and a manifest's keys become a `Kernel` a variant.

`front_end.py` is what a language must supply, `variants.py` multiplies the lists and names the results, and
`kernels.py` is what manifests, commands and `farm.compile` call.
"""
