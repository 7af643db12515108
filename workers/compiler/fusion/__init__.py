"""Fusion: decides which nodes of the front end's graph share a kernel, and emits each group as one loop nest.

Fusion is driven by demand. When the front end needs some nodes in buffers, they get one kernel for each shape, and
that kernel computes every lazy node behind them, up to the limits in `grouping`. So

    e = exp(x - max(x, axis=1))
    return e / sum(e, axis=1), -e, w + 1        # w has another shape than x

becomes two kernels. One has the first two results, and for each row of `x` finds the maximum, then the sum, and then
writes both rows. The other has `w + 1`. Neither `e` nor the maximum nor the sum ever gets a buffer.

    stage           the `specialize` stage, which joins the front end and this package. Start here
    grouping        which nodes share a kernel, and where a kernel that grows too large is cut
    maps            a group as an elementwise kernel
    row_reductions  a group that also reduces its own rows, as above
    epilogues       a map that joins the matmul or the convolution in front of it

Producers fuse into any other reduction when the front end reads them: see `frontend/graph/reading.py`.
Kernels that only share a launch are chosen later, once their buffers are known: see `memory/shared_launches.py`.
"""
