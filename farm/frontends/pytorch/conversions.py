"""`Conversion`, which is a PyTorch model as StableHLO without its weights' values, and the cache of conversions.

Importing PyTorch takes seconds, and so does decomposing a model that it must trace again. A conversion depends on no
weight's values, so it is kept under FARM_HOME by a digest of the graph.
"""

import contextlib
import functools
import gc
import importlib.metadata
import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from cache.keys import digest_of, key_of
from farm.files.memo_folder import MemoFolder
from farm.spec.locations import anchored
from farm.spec.settings import Settings

_FARM = Path(__file__).parents[2]
# All the code that shapes a conversion is in these files of `farm/`.
_CONVERTER = (
    "frontends/pytorch/**/*.py",
    "frontends/stablehlo/**/*.py",
    "runtime/structure.py",
    "runtime/trees.py",
    "runtime/module_calls.py",
)
_OBJECTS_PER_COLLECTION = 100_000


@dataclass(frozen=True)
class NeededWeight:
    # The code uses the first name. Any other is that of a parameter which is tied to it.
    names: tuple[str, ...]
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Conversion:
    code: str
    weights: tuple[NeededWeight, ...]
    # This is false if the code depends on more than the graph's text, such as the user's decomposition of an op.
    can_be_cached: bool = True


def remembered(graph: bytes, convert: Callable[[], Conversion]) -> Conversion:
    """Return the conversion of a model, calling `convert` only if the cache lacks it.

    `graph` must differ for any two models whose conversions differ.
    """
    convert = _rare_garbage_collection()(convert)
    if not (converter := _converter_digest()) or not _has_default_settings():
        return convert()
    files = MemoFolder(anchored(Settings.read().home), "conversion")
    is_tf32 = allows_tf32()
    key = key_of({"graph": digest_of(graph), "converter": converter, "tf32": str(is_tf32)})
    if packed := files.recall(key):
        form = json.loads(packed)
        weights = (NeededWeight(tuple(each["names"]), each["dtype"], tuple(each["shape"])) for each in form["weights"])
        return Conversion(form["code"], tuple(weights))
    # Converting may have imported PyTorch, which takes its first precision from the environment.
    if (conversion := convert()).can_be_cached and allows_tf32() == is_tf32:
        files.remember(key, json.dumps(asdict(conversion)).encode())
    return conversion


@contextlib.contextmanager
def _rare_garbage_collection() -> Iterator[None]:
    """Importing PyTorch and tracing make many objects that stay alive. Scanning them takes a fifth of the time."""
    usual = gc.get_threshold()
    # If another thread has raised the threshold, it is the one to put it back. Zero means that collection is off.
    if is_ours := 0 < usual[0] < _OBJECTS_PER_COLLECTION:
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
    try:
        yield
    finally:
        if is_ours:
            gc.set_threshold(*usual)


@functools.cache
def _converter_digest() -> str | None:
    """Return a digest of our code and of the libraries' versions, or None if one of those is not installed."""
    try:
        versions = {package: importlib.metadata.version(package) for package in ("torch", "sympy", "numpy")}
    except importlib.metadata.PackageNotFoundError:
        return None
    files = [file for pattern in _CONVERTER for file in _FARM.glob(pattern)]
    return key_of(versions | {str(file.relative_to(_FARM)): digest_of(file.read_bytes()) for file in files})


def allows_tf32() -> bool:
    """Whether PyTorch would use TF32 for a matmul on a GPU, as after `torch.set_float32_matmul_precision("high")`."""
    # Each of PyTorch's ways to allow TF32 shows in this setting.
    return (torch := sys.modules.get("torch")) is not None and torch.backends.cuda.matmul.fp32_precision == "tf32"


def _has_default_settings() -> bool:
    """Whether this process has left alone the settings of PyTorch that change how ops decompose."""
    if not (torch := sys.modules.get("torch")):
        return True
    return torch.get_default_dtype() == torch.float32 and not any(map(torch.is_autocast_enabled, ("cpu", "cuda")))
