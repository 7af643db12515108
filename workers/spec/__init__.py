"""What is to be built, as plain data that every layer above may import. Nothing here loads MLIR or LLVM.

Start with `targets.py`, the table of architectures, and `options.py`. `backends/` says what each family of targets
reads and makes, `toolchain.py` digests the code and the tools for a key, and `messages.py` is what workers are sent.
"""
