"""Decides where each buffer of the host program lives, and when it is freed.

`stage` runs these passes in order, and then outlines the kernels:

    hoisting         moves invariant kernels out of loops, and later the loops' temporaries
    ownership        frees each buffer after its last use, and reuses freed buffers
    control_flow     lets loops and branches write buffers that were allocated before them
    checks           drops repeated checks, and moves checks ahead of the first write to a donated argument
    donation         lets a result take the storage of a donated argument
    shared_launches  lets sibling kernels share a launch on a GPU
    in_place         lets a kernel write over a temporary that it reads
    results          lets the caller supply the results' storage

`footprint` then measures how much workspace the program needs. `accesses` finds a buffer's reads and writes, and
`effects` an op's.
"""
