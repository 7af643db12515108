"""Decides where each buffer of the host program lives, and when it is freed.

`stage` runs these passes in order, and then outlines the kernels:

    ownership    frees each buffer after its last use, and reuses freed buffers
    donation     lets a result take the storage of a donated argument
    in_place     lets a kernel write over a temporary that it reads
    results      lets the caller supply the results' storage

`footprint` then measures how much workspace the program needs.
"""
