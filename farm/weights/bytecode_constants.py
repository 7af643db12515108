"""Takes the large constants out of bytecode or a jax.export file that is over the limit for a source.

That takes MLIR, so a child process does it. It holds the model, and leaves the constants in a temporary file that has
no name, so that nothing stays behind after a crash.
"""

import contextlib
import functools
import json
import os
import subprocess
import tempfile
import weakref
from collections.abc import Iterator

from farm.errors import UsageError
from farm.spec.kernels import check_source_size, over_limit
from farm.weights.tensors import RangeReader, Tensor, read_range
from workers.sandbox.launch import python_command

_PROGRAM = "workers.compiler.frontend.parse.extraction_process"


class _TemporaryData:
    """A temporary file that is closed once no tensor reads from it any more."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def read(self, offset: int, size: int) -> Iterator[bytes]:
        yield from read_range(self.file.fileno(), offset, size)


def extract_from_bytecode(read: RangeReader, size: int, label: str) -> tuple[bytes, dict[str, Tensor]]:
    """Return the code that remains, and the constants by the names that it has for them."""
    try:
        data, constants, offset = _TemporaryData(), {}, 0
        for name, dtype, shape, length in _run_child(read(0, size), data, label):
            pieces = functools.partial(data.read, offset, length)
            constants[name] = Tensor(f"a constant of {label}", dtype, tuple(shape), length, pieces)
            offset += length
        check_source_size(code_size := os.fstat(data.file.fileno()).st_size - offset, label)
        return b"".join(data.read(offset, code_size)), constants
    except OSError as error:
        raise UsageError(f"cannot take the constants out of {label}: {error}") from None


def _run_child(source: Iterator[bytes], data: _TemporaryData, label: str) -> list[tuple[str, str, list[int], int]]:
    with tempfile.TemporaryFile() as listing, tempfile.TemporaryFile() as errors:
        command = python_command(_PROGRAM, listing.fileno())
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=data.file, stderr=errors, pass_fds=[listing.fileno()]
        ) as child:
            try:
                _feed(child, source)
            except BaseException:
                child.kill()
                raise
        if child.returncode:
            errors.seek(0)
            last_line = errors.read().decode(errors="replace").strip().rpartition("\n")[2][:1000]
            cause = last_line if child.returncode > 0 else f"MLIR was ended by signal {-child.returncode}"
            raise UsageError(f"{over_limit(label)}, and its constants cannot be taken out: {cause}")
        listing.seek(0)
        return list(json.load(listing))


def _feed(child: "subprocess.Popen[bytes]", source: Iterator[bytes]) -> None:
    assert child.stdin
    # A child that has died is reported by its exit status.
    with contextlib.suppress(BrokenPipeError), child.stdin:
        child.stdin.writelines(source)
    child.wait()
