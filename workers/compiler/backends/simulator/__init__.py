"""The simulator backend: GPU kernels become a CPU library that checks every access."""
