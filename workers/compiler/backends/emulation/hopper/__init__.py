"""Emulation of Hopper's asynchronous instructions: `wgmma`, TMA, mbarriers, named barriers and proxy fences.

An asynchronous operation moves its data at once, and leaves an event on the shared memory and the registers that it
used. Touching those is a fault until the thread has waited for the event, or is ordered after a warp that has. So a
missing wait is reported whichever thread happens to run first.

    instructions   the table of these instructions, which `ptx` consults before its own; start here
    registers      guards the registers of a `wgmma` that is in flight
    wgmma, tma     the matrix multiply, and tensor maps with their copies
    barriers       mbarriers and named barriers
    ordering       events, vector clocks and proxy fences, and the check of each access to shared memory
    state          the records that a block keeps for all of this
    routines       the notation in which that run-time code is written
"""
