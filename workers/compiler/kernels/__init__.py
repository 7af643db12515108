"""The typed kernels, which say what is computed and leave the loops to a schedule."""
