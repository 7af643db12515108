"""Linked kernels, as a client asks for them and writes them out. `c` holds the runtime that goes with them."""
