"""The link step: a kernel's built targets become one object file and one shared library.

Start at `link.py`. `parts.py` gathers the targets' host code and device images. `farm_interface.py` then puts them
behind the record that farm.c reads, or `tensorflow_interface.py` behind the entry that TensorFlow calls.
"""
