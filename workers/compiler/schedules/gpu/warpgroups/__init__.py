"""Schedules for a target with the feature "wgmma", whose matrix instructions read shared memory by themselves.

    global memory --TMA, or tiles/copies.py--> swizzled shared memory --> asynchronous matrix instructions

A *warpgroup* is four adjacent warps, which multiply 64 rows together. TMA is a unit that copies a *box* of a tensor at
one thread's request. A *tensor map* describes the tensor to it, and an *mbarrier* counts the bytes that have arrived.

`matmul.py` and `attention.py` are the schedules, and `pipeline.py` is their main loop. `tensor_maps.py` decides what
TMA can copy. `primitives.py` has what these need of a backend. The simulator lacks that, so emulation checks them.
"""
