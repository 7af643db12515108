"""`farm.compile`: takes one source and one target, and returns a `Program` that is ready to call.

It builds on the server that FARM_SERVER names, or else on an embedded farm that the process keeps between calls.
"""

import functools
import os
import sys
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from farm.build.embedded_farm import EmbeddedFarm
from farm.build.farm_protocol import Farm
from farm.build.programs import compile_kernel
from farm.build.stage_dumps import show_stages, wants_printing
from farm.errors import UsageError
from farm.fork_locks import IMPORTING, hold_across_forks
from farm.frontends.languages.kernels import kernels_by_keywords, language_of
from farm.frontends.source_files import SOURCE_SUFFIXES, load_bytes, load_file
from farm.project.tuning_file import read_tuning
from farm.runtime import Program
from farm.runtime.host_program import HostProgram
from farm.shadowed_packages import own_packages
from farm.spec.kernels import Kernel, parse_options, resolve_targets, stem_of
from farm.spec.locations import Locations, locate
from farm.spec.settings import Settings, cores
from farm.weights.sources import GivenWeights, Source
from workers.pools.local import LocalPool
from workers.spec.languages import Language
from workers.spec.messages import Limits
from workers.spec.targets import nearest_target
from workers.spec.tuning import Config

if TYPE_CHECKING:
    from jax.export import Exported
    from jax.stages import Lowered
    from torch.export import ExportedProgram
    from torch.nn import Module

# Before a fork, handlers run in reverse order of registration. The imports above registered the cache's, which stops
# all transactions, and this lock's holder may need one. So the lock is registered a second time, to be taken first.
hold_across_forks(lambda: IMPORTING)


def compile(
    source: "str | bytes | bytearray | os.PathLike[str] | Lowered | Exported | Module | ExportedProgram",
    target: str = "host",
    *,
    weights: GivenWeights = None,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    **options: Any,
) -> Program:
    """Compile MLIR, a model's file, or a model of JAX's or PyTorch's, or fetch it from the cache.

    `weights` is a .safetensors or .npz file, a list of them, or a mapping from names to arrays. The parameters of a
    JAX function that it gives values to are left out when the program is called. `args`, `kwargs` and
    `dynamic_shapes` are for a `torch.nn.Module`, and mean what they do to `torch.export.export`. The option
    `tuning` may also be a file of `farm tune`, or a pair of that and the name of a kernel in it.

    A source in another language, such as a .cu file or text with `language="cuda"`, gives a `DeviceKernel`. The keys
    that a manifest has for that language are keywords here.
    """
    if not isinstance(options.get("tuning"), Mapping | None):
        options["tuning"] = _tuning_from(options["tuning"], source, _one_target(target))
    if (torch := sys.modules.get("torch")) and isinstance(source, torch.nn.Module | torch.export.ExportedProgram):
        with own_packages():
            from farm.frontends.pytorch.exporting import Example
            from farm.frontends.pytorch.modules import read_torch_object
        # Tracing takes long, so a mistake in these is reported first.
        _one_target(target)
        parse_options(options)
        prepared, structure = read_torch_object(source, Example(args, kwargs, dynamic_shapes), weights)
        return _compile(prepared, target, options)._with_structure(structure)
    if not (args is None and kwargs is None and dynamic_shapes is None):
        kind = type(source).__name__
        raise UsageError(f"`args`, `kwargs` and `dynamic_shapes` are for a torch.nn.Module, and the source is a {kind}")
    if type(source).__module__.partition(".")[0] in ("jax", "jaxlib"):
        with own_packages():
            from farm.frontends.jax_objects import PytreeProgram, read_jax_object
        prepared, function = read_jax_object(source, weights)
        return PytreeProgram(_compile(prepared, target, options), function)
    if isinstance(source, os.PathLike):
        if language := language_of(path := Path(source), options.get("language")):
            return _compile_device_code(language, path, target, weights, options)
        return _compile(load_file(path, weights), target, options)
    if not isinstance(source, str | bytes | bytearray):
        raise UsageError(
            f"the source is a {type(source).__name__}: give MLIR text, bytes or a Path, JAX's Lowered or Exported, "
            "or PyTorch's Module or ExportedProgram"
        )
    if isinstance(source, str) and "\n" not in source and source.endswith(SOURCE_SUFFIXES):
        raise UsageError(f"a str is taken as MLIR text: for a file, give Path({source!r})")
    data = source.encode(errors="surrogatepass") if isinstance(source, str) else bytes(source)
    if language := language_of(None, options.get("language")):
        return _compile_device_code(language, data, target, weights, options)
    return _compile(load_bytes(data, "<source>", weights), target, options)


def _tuning_from(given: object, source: object, target: str) -> dict[str, Config]:
    """Return a kernel's entries from a tuning file. Unless it is named, it is the source's or the file's only one."""
    path, name = given if isinstance(given, tuple) and len(given) == 2 else (given, None)
    if not isinstance(path, str | os.PathLike) or not isinstance(name, str | None):
        raise UsageError("`tuning` takes a file, a pair of a file and a kernel's name, or a table of configurations")
    file = read_tuning(Path(path))
    if name is None and isinstance(source, os.PathLike):
        name = stem_of(Path(source))
    elif name is None and len(file.kernel_names) > 1:
        raise UsageError(f"{path} has several kernels: name one, as in tuning=(path, {min(file.kernel_names)!r})")
    name = name or min(file.kernel_names, default="")
    return {each: winner.config for each, winner in file.winners.get((name, target), {}).items()}


def _compile_device_code(
    language: type[Language], source: Path | bytes, target: str, weights: GivenWeights, keywords: dict[str, Any]
) -> Program:
    if weights is not None:
        raise UsageError(f"{language.title} takes no `weights`")
    (kernel,) = kernels_by_keywords(language, source, [_one_target(target)], keywords, is_single=True)
    return _build(kernel)


def _compile_for_device(source: bytes, architecture: str, options: dict[str, Any]) -> HostProgram:
    """Compile a variant for the known target that is nearest to a device's architecture.

    The runtime's JIT calls this from `farm/runtime/full_install.py`, through the lazy export in `farm/__init__.py`.
    """
    return _compile(Source("<the kernel's IR>", source, {}, {}), nearest_target(architecture), options)


def _one_target(target: str) -> str:
    targets = resolve_targets(target)
    if len(targets) != 1:
        raise UsageError(f"farm.compile takes one target, not {len(targets)}: use `farm build` for several")
    return targets[0]


def _compile(source: Source, target: str, options: dict[str, Any]) -> HostProgram:
    target = _one_target(target)
    # These calls import modules on first use, and a fork must not catch such an import half done.
    with IMPORTING:
        kernel = source.kernel("kernel", {target: parse_options(options)})
    program = _build(kernel)
    assert isinstance(program, HostProgram)
    return program


def _build(kernel: Kernel) -> Program:
    with IMPORTING:
        settings = _settings_in(frozenset(os.environ.items()))
        farm = _remote(os.getpid(), settings, locate(settings)) if settings.server else _embedded(settings)
    # The IR is printed by compiling on this machine, even if the build goes to a server.
    if wants_printing([kernel]):
        show_stages(_embedded(settings).pool, [kernel])
    try:
        return compile_kernel(farm, kernel)
    except KeyboardInterrupt:
        if isinstance(farm, EmbeddedFarm):
            # Without this, the interpreter's exit would wait for the kernel to finish.
            _embedded_for.cache_clear()
            farm.pool.close()
        raise


@functools.lru_cache(maxsize=1)
def _settings_in(environment: frozenset[tuple[str, str]]) -> Settings:
    """Read the settings, which takes milliseconds, only when the environment has changed."""
    return Settings.read()


def _embedded(settings: Settings) -> EmbeddedFarm:
    # Opening a farm imports modules on first use too.
    with IMPORTING:
        return _embedded_for(os.getpid(), locate(settings), settings.limits)


@functools.lru_cache(maxsize=1)
def _embedded_for(pid: int, locations: Locations, limits: Limits) -> EmbeddedFarm:
    """Keep one farm, so that its compile process stays warm. Other settings, or a fork's `pid`, get a new one."""
    farm = EmbeddedFarm(locations, LocalPool(cores(), limits))
    weakref.finalize(farm, _close, pid, farm.pool)
    return farm


def _close(pid: int, pool: LocalPool) -> None:
    # A forked child inherits this finalizer, and must leave its parent's pool alone.
    if pid == os.getpid():
        pool.close()


@functools.lru_cache(maxsize=1)
def _remote(pid: int, settings: Settings, local: Locations) -> Farm:
    """Keep one client. `pid` only keys the cache, so that a forked child does not share its parent's connections."""
    with own_packages():
        from farm.client.remote_farm import RemoteFarm
    return RemoteFarm(settings.server or "", settings.plain_token, local)
