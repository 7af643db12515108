"""`tf_to_kernel`: TensorFlow's kernel generator, with its flags, through the cache."""

import argparse
import sys
from pathlib import Path
from typing import Any

from api.cli.farm_choice import FarmChoice, show_debugging
from farm.deploy.exit_codes import exiting_on_errors
from farm.errors import UsageError
from farm.files.atomic_file import replace_file
from farm.frontends.source_files import kernel_from_file
from farm.linking.single import linked_artifact
from farm.spec.kernels import Kernel, parse_options, resolve_targets
from farm.spec.shards import links_for
from workers.spec.links import Interface
from workers.spec.options import Options
from workers.spec.targets import AARCH64, TARGETS

_SWITCHES = {
    "cpu_codegen": "Make code for the CPU.",
    "index_64bit": "Use 64-bit indices on the GPU.",
    "enable_ftz": "Flush f32 subnormals to zero.",
    "jit": "Only call TensorFlow's JIT compiler.",
    "jit_i64_indexed_for_large_tensors": "Call it for a tensor that is too large for 32-bit indices.",
    "embed_memref_prints": "Print each buffer's type, size and address as the kernel runs.",
    "print_ptx": "Print the PTX to standard error.",
    "print_llvmir": "Print the LLVM IR to standard error.",
}
_LISTS = {
    "arch": "Such as sm_80,compute_90 or gfx90a,gfx942.",
    "tile_sizes": "Threads in a block.",
    "unroll_factors": "Elements for each thread.",
}
_TRUTHS = {"": True, "true": True, "1": True, "false": False, "0": False}
# A JIT object holds no device code, so this only has its source checked.
_ANY_GPU = "sm_80"


def _truth(text: str) -> bool:
    if text.lower() not in _TRUTHS:
        raise argparse.ArgumentTypeError(f"give True or False, not {text!r}")
    return _TRUTHS[text.lower()]


def _parser() -> argparse.ArgumentParser:
    """Use argparse and not Typer, since LLVM's flags take one dash or two, and a switch may have a value."""
    parser = argparse.ArgumentParser(prog="tf_to_kernel", description=__doc__, allow_abbrev=False)

    def add(name: str, description: str, **more: Any) -> None:
        spellings = dict.fromkeys(dashes + each for dashes in ("--", "-") for each in (name, name.replace("_", "-")))
        first, *others = spellings
        parser.add_argument(first, dest=name, help=description, **more)
        parser.add_argument(*others, dest=name, help=argparse.SUPPRESS, **more)

    add("input", "The MLIR source.", type=Path, default=Path("foo.mlir"))
    add("output", "The object file to write.", type=Path, default=Path("foo.bin"))
    for name, description in _LISTS.items():
        add(name, description, action="append", default=[], metavar="A,B")
    add("max_supported_rank", "Of a broadcast, after merging. Default: 5.", type=int, metavar="N")
    add("host_triple", "The CPU that the object is for. Default: this one.", metavar="TRIPLE")
    for name, description in _SWITCHES.items():
        add(name, description, type=_truth, nargs="?", const=True, default=False, metavar="BOOL")
    return parser


def _targets(flags: argparse.Namespace, options: Options) -> list[str]:
    # ROCm's names carry features, as in gfx90a:sramecc+:xnack-. An hsaco runs with those in either state.
    named = resolve_targets([name.partition(":")[0] for name in ",".join(flags.arch).split(",")])
    on_cpu = [name for name in named if TARGETS[name].cpu]
    if flags.cpu_codegen:
        # TensorFlow's Bazel rules pass the GPUs in --arch even for CPU code, so they are ignored.
        return on_cpu or ["aarch64" if options.host_triple == AARCH64 else "x86-64"]
    if not named and not flags.jit:
        raise UsageError("give --arch, such as --arch=sm_80,compute_90, or --cpu_codegen=True")
    return named or [_ANY_GPU]


def _kernel(flags: argparse.Namespace) -> Kernel:
    given = {name: value for name, value in vars(flags).items() if name in Options.model_fields}
    # A list flag may be repeated, so its values are joined into the one comma-separated string that an option takes.
    lists = {name: ",".join(filter(None, given[name])) for name in _LISTS if name in given}
    # TensorFlow's runtime launches every image of a kernel alike, and asks for no dynamic shared memory.
    given |= lists | {"plain_launches": True}
    options = parse_options({name: value for name, value in given.items() if value not in (None, "")})
    return kernel_from_file(flags.input, _targets(flags, options), options)


def run() -> None:
    flags = _parser().parse_args(sys.argv[1:])
    # The TensorFlow releases that pass --max_supported_rank are also those whose `tf_jit_compile` takes that parameter.
    interface: Interface = "tensorflow" if flags.max_supported_rank is None else "tensorflow-max-rank"
    with exiting_on_errors():
        kernel = _kernel(flags)
        # This raises if the targets cannot be linked together, before anything is compiled.
        links_for([(kernel.name, kernel.shards)], interface)
        if flags.output.exists() and flags.output.samefile(flags.input):
            raise UsageError("--output names the input")
        with FarmChoice.from_flags().open() as farm:
            replace_file(flags.output, linked_artifact(farm, kernel, interface, "object"))
        show_debugging([kernel])
