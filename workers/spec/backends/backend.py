"""What a backend must say about itself."""

# The front end or the host stage reads these, whatever the target.
COMMON_OPTIONS = frozenset(
    {
        "entry",
        "argument_shapes",
        "argument_values",
        "max_supported_rank",
        "enable_ftz",
        "embed_memref_prints",
        "jit",
        "specialize",
        "max_variants",
    }
)
GPU_OPTIONS = COMMON_OPTIONS | {
    "tile_sizes",
    "unroll_factors",
    "index_64bit",
    "jit_i64_indexed_for_large_tensors",
    "device",
    "host_triple",
}


class Backend:
    """Turns a program's loops into one kind of artifact. A subclass sets these attributes."""

    # The artifact's name in metadata, such as "cubin".
    kind: str
    # Backends of one vendor make code for the same devices.
    vendor: str
    # The heading of its targets in `farm targets`.
    title: str

    # The options that it reads. The others are reset to their defaults before a key is made or a stage is run, so a
    # stage cannot depend on an option that is missing from the key.
    options: frozenset[str]
    # The `device` option describes the hardware itself. On a real GPU it can only narrow what the compiler uses.
    has_configurable_hardware: bool = False

    # Its stages, in order, which come between the common ones and the host stage. They are given as MODULE:NAME,
    # since importing them would load MLIR and LLVM.
    stages: str
    # The stage that the option `emulate` adds, which makes a CPU library of a real GPU's code.
    emulation: str | None = None
    # The stage whose dump is nearest to what runs, and what that dump holds.
    final_stage: str
    final_code: str

    # Its part of the toolchain digest. `sources` are the files and folders in `workers/` that are left out of the
    # digest of every backend that does not list them. `packages` count by their versions, and `libraries`, which
    # are names in `toolchain.py`, by their contents.
    sources: tuple[str, ...]
    packages: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ()

    # The number of its kind in a linked kernel's table of variants. The runtime tries the lowest first. None means
    # that its targets cannot be linked.
    link_rank: int | None
    # The artifact of a link that holds its device images. None means that it has no code apart from the host's.
    container: str | None = None
