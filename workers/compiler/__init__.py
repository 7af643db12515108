"""The staged pipeline. Only a guarded compile process imports the modules that load MLIR or LLVM."""
