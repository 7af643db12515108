"""What producers wrap around a program: file formats, shardings, and the calling convention of JAX."""
