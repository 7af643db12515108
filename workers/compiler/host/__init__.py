"""Host code, which checks shapes, allocates buffers and launches kernels."""
