"""The compilers of the languages other than MLIR, each of which drives a vendor's tool in a compile process.

`workers/spec/languages/language.py` says how to add one. `unit.py` is what a compiler is given and what it returns, and
`pipeline.py` does all that they have in common. Each folder is one language.
"""
