"""Schedules for a target with the feature "wgmma", whose matrix instructions read shared memory by themselves.

    global memory --TMA, or tiles/copies.py--> swizzled shared memory --> asynchronous matrix instructions

A *warpgroup* is four adjacent warps, which multiply 64 rows together. TMA is a unit that copies a *box* of a tensor at
one thread's request. A *tensor map* describes the tensor to it, and an *mbarrier* counts the bytes that have arrived.

`matmul.py` is the schedule, and `pipeline.py` its main loop. `tensor_maps.py` decides what TMA can copy.
`primitives.py` has the operations that these need of a backend. The simulator lacks them, so emulation checks them.
"""
