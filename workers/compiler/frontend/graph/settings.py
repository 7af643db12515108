"""What the specialize stage reads of a target and its options. All GPUs agree on it, so they share their host code."""

from dataclasses import dataclass

from workers.spec.options import Options
from workers.spec.targets import Target

_ANY = 2**62


@dataclass(frozen=True)
class Splitting:
    """A reduction with fewer results and more terms and elements than these is first cut into parts of `part` terms."""

    part: int
    results: int
    terms: int
    elements: int = 0


@dataclass(frozen=True)
class SpecializeSettings:
    max_rank: int
    # One team cannot fill a GPU.
    rows: Splitting = Splitting(8192, results=256, terms=32768)
    columns: Splitting = Splitting(256, results=2**15, terms=1024)
    # For a reducer that may not commute, where one thread or lane takes all of a part.
    in_order: Splitting = Splitting(128, results=2**15, terms=256)
    fuse_fill: bool = True
    # A sort takes shorter tiles until it has this many.
    sort_threads: int = 4096


def specialize_settings(target: Target, options: Options) -> SpecializeSettings:
    if not target.cpu:
        return SpecializeSettings(options.max_supported_rank)
    # Out of the caches, a CPU's prefetcher follows only so many rows at once.
    columns = Splitting(32, results=_ANY, terms=128, elements=2**19)
    if options.reduction_2d_tile_sizes:
        height = max(options.reduction_2d_tile_sizes[0], 2)
        columns = Splitting(height, results=_ANY, terms=height)
    rows = Splitting(16384, results=16, terms=65536)
    in_order = Splitting(1024, results=16, terms=65536)
    return SpecializeSettings(options.max_supported_rank, rows, columns, in_order, options.fuse_fill, sort_threads=0)
