"""The AMD backend: ROCDL, LLVM and lld make an hsaco."""
