"""Puts the weights of an embedded build into its cache."""

from collections.abc import Sequence

from cache.entries import Cache
from farm.spec.kernels import Kernel


def store_weights(cache: Cache, kernels: Sequence[Kernel]) -> None:
    for kernel in kernels:
        for weight in kernel.weights.values():
            cache.add_blobs([b"".join(weight.pieces())])
