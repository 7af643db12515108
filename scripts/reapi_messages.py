"""Compiles `api/protocols/reapi.proto`: `python -m scripts.reapi_messages`.

Commit what it writes beside that file: the descriptors that the server loads, and the types that mypy reads.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

FOLDER = Path(__file__).parent.parent / "api/protocols"
_NOTICE = b"# Generated from reapi.proto by `python -m scripts.reapi_messages`.\n# mypy: ignore-errors\n"


def up_to_date_files() -> dict[Path, bytes]:
    """Return what each generated file should contain."""
    with tempfile.TemporaryDirectory() as scratch:
        outputs = ["--descriptor_set_out=reapi.binpb", "--pyi_out=."]
        protoc = [sys.executable, "-m", "grpc_tools.protoc", f"--proto_path={FOLDER}", *outputs, "reapi.proto"]
        subprocess.run(protoc, cwd=scratch, check=True)
        return {
            FOLDER / "reapi.binpb": Path(scratch, "reapi.binpb").read_bytes(),
            FOLDER / "reapi.pyi": _NOTICE + Path(scratch, "reapi_pb2.pyi").read_bytes(),
        }


if __name__ == "__main__":
    for path, contents in up_to_date_files().items():
        path.write_bytes(contents)
