"""The native tools: LLVM, lld, and the ELF files that they write."""
