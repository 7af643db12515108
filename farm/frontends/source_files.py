"""Where every source file enters the client: finds its kind from its contents, and returns it as a `Source`.

MLIR and JAX's exports are taken as they are. Another framework's model goes to its front end, which is imported only
then. Any other file is refused by the name of its kind.
"""

import importlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from farm.errors import UsageError
from farm.frontends.languages.kernels import language_of
from farm.shadowed_packages import own_packages
from farm.spec.kernels import Kernel, check_name, read_source, stem_of
from farm.weights.sources import GivenWeights, Source, source_from_bytes, source_from_file
from workers.compiler.frontend.parse.file_kinds import ONNX, PT2, SAMPLE_BYTES, FileKind, kind_of, kind_of_bytes
from workers.spec.options import Options

# A str that ends in one of these is a file's name, given by mistake for its text.
SOURCE_SUFFIXES = (".mlir", ".mlirbc", ".jaxexport", ".onnx", ".pt2", ".cu")


class FrontEnd(Protocol):
    """Converts a model, given as a regular file or as its bytes. Messages call it `label`."""

    def __call__(self, model: Path | bytes, label: str, weights: GivenWeights, /) -> Source: ...


# These are the module and the name of the `FrontEnd` for each kind of file that has one.
_FRONT_ENDS: dict[FileKind, tuple[str, str]] = {
    ONNX: ("farm.frontends.onnx_models.model", "read_onnx"),
    PT2: ("farm.frontends.pytorch.pt2_files", "read_pt2"),
}


def kernel_from_file(path: Path, targets: Iterable[str], options: Options, weights: GivenWeights = None) -> Kernel:
    if language := language_of(path):
        raise UsageError(f"{path} is {language.title}, which has no host code: build it with `farm compile`")
    return load_file(path, weights).kernel(check_name(stem_of(path)), dict.fromkeys(targets, options))


def load_file(path: Path, weights: GivenWeights = None) -> Source:
    """Read a source of any kind that is taken, with its weights."""
    try:
        if path.is_dir() and (path / "saved_model.pb").is_file():
            return load_file(path / "saved_model.pb")
        if not path.is_file():
            # A pipe can be read only once.
            return load_bytes(read_source(path), str(path), weights, path)
        with path.open("rb") as file:
            start = file.read(SAMPLE_BYTES)
            file.seek(max(os.fstat(file.fileno()).st_size - SAMPLE_BYTES, 0))
            kind = kind_of(start, file.read(SAMPLE_BYTES))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    return _front_end(kind, str(path))(path, str(path), weights) if kind else source_from_file(path, weights)


def load_bytes(data: bytes, label: str, weights: GivenWeights = None, path: Path | None = None) -> Source:
    """Do what `load_file` does for a source in memory. Weight files are looked for beside `path`."""
    kind = kind_of_bytes(data)
    return _front_end(kind, label)(data, label, weights) if kind else source_from_bytes(data, label, weights, path)


def _front_end(kind: FileKind, label: str) -> FrontEnd:
    if kind not in _FRONT_ENDS:
        raise UsageError(f"{label} is {kind.name}. {kind.advice}")
    module, name = _FRONT_ENDS[kind]
    with own_packages():
        front_end: FrontEnd = getattr(importlib.import_module(module), name)
    return front_end
