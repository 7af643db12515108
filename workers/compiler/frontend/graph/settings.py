"""What the `specialize` stage reads of a target and its options. GPUs with equal options share the stage."""

from dataclasses import dataclass

from workers.spec.hardware import Cpu
from workers.spec.options import Options
from workers.spec.targets import Target

_UNLIMITED = 2**62


@dataclass(frozen=True)
class Splitting:
    """When a long reduction is split into parts, and how many terms each part has. All three bounds must be met."""

    part_length: int
    # The bounds are on the number of results, on the terms of each result, and on the terms of all of them together.
    results_below: int
    length_above: int
    elements_above: int = 0


@dataclass(frozen=True)
class SpecializeSettings:
    """The defaults are those of a GPU."""

    # An unranked broadcast gets this many loops. A call whose shapes need more, even after merging, fails.
    max_rank: int
    # If this is false, a GPU's kernels may count a tensor's elements in 32 bits.
    index_64bit: bool = False
    # A few long rows are split, because each has only one thread group, and those cannot fill a GPU.
    rows: Splitting = Splitting(8192, results_below=256, length_above=32768)
    columns: Splitting = Splitting(256, results_below=2**15, length_above=1024)
    # This applies where the combiner may not commute, so that one thread or lane takes a whole part.
    ordered: Splitting = Splitting(128, results_below=2**15, length_above=256)
    # A CPU reads a tensor's value without waiting for a device, so it can afford to check values as well as sizes.
    checks_values: bool = False
    # A CPU's kernels read constants where host code has them, so those need no upload.
    shares_memory: bool = False
    # If this is false, a reduction's initial values are written by a kernel of their own.
    fuse_fill: bool = True
    # A scan is split like a reduction, and the scan of its parts' totals again, up to this many times in all.
    scans: Splitting = Splitting(64, results_below=2**15, length_above=128)
    scan_levels: int = 3
    # One thread merges up to this many elements in each pass of a merge sort. It is a power of two.
    merge_tile: int = 8
    # True on a CPU, whose few threads are each fast and have caches and a stack. One of them then sorts or transforms
    # a whole row, or applies a scatter's updates in turn, where a GPU needs a thread for every few elements.
    has_few_threads: bool = False
    # On a GPU, a launch costs more than a little more arithmetic or a less regular read, and fusion weighs them so.
    saves_launches: bool = True
    # Matmuls are prepared for this processor's microkernels. It is None if the options rule those out.
    cpu: Cpu | None = None
    pack_weights: bool = False
    # Attention becomes one kernel unless the options rule out its schedule.
    fuses_attention: bool = True


def _holds_attention(options: Options) -> bool:
    """Return whether the `device` option leaves a GPU a whole warp, and the shared memory for the smallest tiles."""
    threads, shared_bytes = options.device.max_threads_per_block, options.device.shared_memory_per_block
    return (threads is None or threads >= 64) and (shared_bytes is None or shared_bytes >= 16 * 1024)


def specialize_settings(target: Target, options: Options) -> SpecializeSettings:
    if not target.cpu:
        return SpecializeSettings(
            options.max_supported_rank, index_64bit=options.index_64bit, fuses_attention=_holds_attention(options)
        )
    # Once a matrix is too large for the caches, it matters that a CPU's prefetcher follows only so many rows at once.
    columns = Splitting(32, results_below=_UNLIMITED, length_above=128, elements_above=2**19)
    if options.reduction_2d_tile_sizes:
        # Parts of one row would leave the second kernel as much to do as the first.
        height = max(options.reduction_2d_tile_sizes[0], 2)
        columns = Splitting(height, results_below=_UNLIMITED, length_above=height)
    return SpecializeSettings(
        options.max_supported_rank,
        rows=Splitting(16384, results_below=16, length_above=65536),
        columns=columns,
        ordered=Splitting(1024, results_below=16, length_above=65536),
        checks_values=True,
        shares_memory=True,
        fuse_fill=options.fuse_fill,
        scans=Splitting(32768, results_below=4, length_above=2**18),
        scan_levels=1,
        merge_tile=4096,
        has_few_threads=True,
        saves_launches=False,
        # The microkernels' multiply-adds would not flush subnormals.
        cpu=target.cpu if options.vectorize and not options.enable_ftz else None,
        pack_weights=options.pack_weights,
        fuses_attention=options.vectorize and not options.enable_ftz,
    )
