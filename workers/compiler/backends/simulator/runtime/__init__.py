"""The simulated GPU itself, written in LLVM IR and linked into every simulator image.

    records.ll   the structures that the other files share; start here
    device.ll    what a kernel calls: its position, barriers, shuffles, matrix instructions and checked accesses
    blocks.ll    the entry point, which runs each block of a launch from barrier to barrier
    warps.ll     runs the lanes of one warp through their shuffles and warp-wide operations
    matrices.ll  the warp-wide operations: matrix instructions, and the loads that feed them
    copies.ll    asynchronous copies
    accesses.ll  checks the bounds and the alignment of an access
    races.ll     finds data races, with shadow memory
    extension.ll lets emulation add checks of its own, and barriers at which only some threads wait

`build` reads and compiles them.
"""
