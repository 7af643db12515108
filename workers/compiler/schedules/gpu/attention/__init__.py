"""The GPU schedule of attention, after FlashAttention-2.

schedule    the choice of tiles, and what a block does with one. Start here
operands    the kernel's rows, and its Q, K and V as operands of `tiles/`
key_loop    the main loop, which copies K and V while it computes
products    the two matmuls of a block of keys, with matrix instructions
fma         the same with plain multiply-adds
scores      from products to scores: scales, masks and biases
softmax     the running maxima and sums, and the weights
results     the way from the totals to the epilogue
hiding      which blocks of keys a tile can skip
magnitudes  the scans of Q, K and V that prove it right to skip them
spans       which keys a row sees, where the mask compares positions
pinning     how the loops around the main loop are kept from costing it registers

Only `key_loop`, `products` and `fma` know how the matmuls are made. The others need just the layout of the sums.
"""
