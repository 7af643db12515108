"""Typed kernels, which say what is computed and leave the loops to a schedule.

`kernel.py` defines the kinds of kernel, and `body.py` the parts of the scalar function that each one computes.
`attention.py` and `routines.py` find the parts of those two kinds. `outline.py` makes a kernel of each loop nest in the
host program, `arguments.py` gives it its parameters, and `descriptions.py` serializes it. docs/internals.md says how to
add a kind of kernel.
"""
