"""Lowerings of dots, ragged dots and convolutions. Start with `contraction.py`.

Those that are worth tiling end in `matmul.py`, whose operands `packing.py` and `pairs.py` prepare for a CPU. The rest
are direct sums, from `sums.py`. On a GPU, `results.py` says how much of what follows a dot its kernel stores.
"""
