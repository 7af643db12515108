"""Makes a static library from object files, with the `llvm-ar` that is installed with kernel-farm."""

import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from farm.errors import ArtifactError
from workers.spec.toolchain import tool_path

_TIMEOUT_SECONDS = 600


def static_library(objects: Mapping[str, bytes]) -> bytes:
    """Return an archive of these files, with its index of symbols. Equal files give equal bytes."""
    try:
        with tempfile.TemporaryDirectory() as scratch:
            for name, data in objects.items():
                Path(scratch, name).write_bytes(data)
            # The names go in a response file, since a large library's would not fit on a command line.
            Path(scratch, "members").write_text("\n".join(objects))
            # The letters ask to append, to create quietly, to write the index, and to leave out times and owners.
            command = [str(tool_path("ar")), "--format=gnu", "qcsD", "archive", "@members"]
            done = subprocess.run(command, cwd=scratch, capture_output=True, timeout=_TIMEOUT_SECONDS)
            if not done.returncode:
                return Path(scratch, "archive").read_bytes()
            cause = done.stderr.decode(errors="replace").strip() or f"llvm-ar ended with status {done.returncode}"
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = str(error)
    raise ArtifactError(f"cannot make the static library: {cause}")
