"""Runs a Python program as if on a machine whose disk holds no compiler's cache."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import ROOT


def run_on_fresh_machine(script, folder, *arguments, **environment):
    """Return the JSON that the script prints, with the number of the farm's warnings added as `warnings`."""
    disk = tempfile.mkdtemp(dir=folder)
    Path(disk, "program.py").write_text(script)
    variables = {"PATH": os.environ["PATH"], "PYTHONPATH": str(ROOT), "HOME": disk, "TMPDIR": disk, **environment}
    done = subprocess.run(
        [sys.executable, "program.py", *arguments],
        cwd=disk,
        env={"OMP_NUM_THREADS": "1", "JAX_PLATFORMS": "cpu", **variables},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    return json.loads(done.stdout) | {"warnings": done.stderr.count("kernel-farm's cache")}
