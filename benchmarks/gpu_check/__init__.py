"""The programs that `make gpu-check` packs besides TensorFlow's library.

`checked.py` and `timed.py` list them, from the plain JAX of `formulas.py` and `gpt2.py`. `projects.py` writes them out
for `farm pack-check`, and `peers.py` has PyTorch's versions of the timed ones.
"""
