"""Opens weight files of any kind, and finds those that lie beside a source."""

import json
from pathlib import Path

from farm.errors import UsageError
from farm.shadowed_packages import own_packages
from farm.spec.kernels import read_source, stem_of
from farm.weights.safetensors_file import safetensors_in
from farm.weights.tensors import Tensor

# An index lists the files of a sharded checkpoint, as Hugging Face's libraries write it.
_INDEX_SUFFIX = ".safetensors.index.json"
WEIGHT_SUFFIXES = (".safetensors", ".npz", _INDEX_SUFFIX)
_ZIP_MAGICS = (b"PK\x03\x04", b"PK\x05\x06")
_LFS_POINTER = b"version https://git-lfs"


def files_beside(source: Path) -> list[Path]:
    stem = source.parent / stem_of(source)
    return [path for suffix in WEIGHT_SUFFIXES if _is_there(path := Path(f"{stem}{suffix}"))]


def _is_there(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:
        # The longer suffix can make a name too long for the file system.
        return False


def tensors_in(path: Path) -> list[tuple[str, Tensor]]:
    """List a file's tensors with their names. Only headers are read."""
    if path.name.endswith(".json"):
        return [named for shard in _shards_of(path) for named in _tensors_in(shard).items()]
    return list(_tensors_in(path).items())


def _tensors_in(path: Path) -> dict[str, Tensor]:
    try:
        if path.exists() and not path.is_file():
            raise UsageError(f"cannot read the weight file {path}: it is not a regular file")
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
        if start == _LFS_POINTER:
            raise UsageError(f"{path} is a Git LFS pointer, not the weights: run `git lfs pull`")
        if not start.startswith(_ZIP_MAGICS):
            return safetensors_in(path)
        # This imports NumPy, which no other build needs.
        with own_packages():
            from farm.weights.npz_file import npz_tensors_in
        if not (tensors := npz_tensors_in(path)):
            raise UsageError(f"{path} holds no .npy arrays. Save a PyTorch checkpoint as .safetensors.")
        return tensors
    except OSError as error:
        raise UsageError(f"cannot read the weight file {path}: {error.strerror}") from None


def _shards_of(index: Path) -> list[Path]:
    try:
        names = set(json.loads(read_source(index))["weight_map"].values())
        # An index is often downloaded, so it may not lead to files elsewhere on this machine.
        if all(name.isprintable() and Path(name).name == name for name in names):
            return [index.parent / name for name in sorted(names)]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        pass
    raise UsageError(f"{index} is not a checkpoint's index, whose `weight_map` names files in its own folder")
