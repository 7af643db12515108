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
        "tuning",
        "for_tuning",
    }
)
# Of those, the stages from `schedule` on read only these two, so the others stay out of a kernel's key.
PROGRAM_OPTIONS = COMMON_OPTIONS - {"enable_ftz", "tuning"}
GPU_OPTIONS = COMMON_OPTIONS | {
    "tile_sizes",
    "unroll_factors",
    "index_64bit",
    "plain_launches",
    "jit_i64_indexed_for_large_tensors",
    "device",
    "host_triple",
}


class Backend:
    """Turns a program's loops into one kind of artifact. A subclass sets these attributes."""

    # Metadata calls its artifact this, such as "cubin".
    kind: str
    # Backends of one vendor make code for the same devices.
    vendor: str
    # `farm targets` lists its targets under this heading.
    title: str

    # It reads these options. The others are reset to their defaults before a key is made or a stage is run, so a
    # stage cannot depend on an option that is missing from the key. Only a JIT kernel's key keeps the others.
    options: frozenset[str]
    # If set, the `device` option changes the hardware itself. Otherwise it changes only what the schedules assume.
    has_configurable_hardware: bool = False

    # Its stages come between the common ones and the host stage. Their `Codegen` is named as MODULE:NAME, since
    # importing it would load MLIR and LLVM.
    codegen: str
    # The dump of `final_stage` is the nearest to what runs. The dashboard calls it `final_code`.
    final_stage: str
    final_code: str

    # These go into its toolchain digest. `sources` are files and folders in `workers/`, which are left out of the
    # digest of any backend that does not list them. `packages` count by their versions, and `libraries`, which
    # are names in `toolchain.py`, by their contents. An emulated build adds the simulator's compiler folder.
    sources: tuple[str, ...]
    packages: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ()

    # This is a frozen ABI tag, shared with farm.c's `KIND_` enum. Linked kernels store it, so never renumber it.
    # Within one vendor, the runtime tries the lowest first. It orders the vendors itself: CUDA, HIP, and then the CPU.
    # None means that its targets cannot be linked.
    variant_kind: int | None
    # A link packs its device images into this artifact. None means that it has no code apart from the host's.
    container: str | None = None
