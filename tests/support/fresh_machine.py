"""Runs JAX and PyTorch programs that share their caches, as if on a machine whose disk is empty."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import ROOT, need_program

JAX_PROGRAM = """
import collections, json, os, pathlib, sys
import farm, jax, numpy as np
from farm.tool_caches import machine

if "OTHER_CPU" in os.environ:
    machine.CPU_INFO = pathlib.Path(os.environ["OTHER_CPU"])
farm.share_jax_cache()

events = collections.Counter()
jax.monitoring.register_event_listener(lambda event, **_: events.update([event.rpartition("/")[2]]))
x, scale = np.arange(4, dtype=np.float32), float(sys.argv[1])
first, second = lambda x: x * scale + 1, lambda x: (x * scale).sum()
second.__name__ = "a_long_name_" * 100 if "JAX_COMPILATION_CACHE_DIR" not in os.environ else "short"
values = [jax.jit(function)(x).tolist() for function in (first, second)]
assert values == [(x * scale + 1).tolist(), 6 * scale]
hits = events["cache_hits"]
print(json.dumps({"hits": hits, "compiled": events["compile_requests_use_cache"] - hits}))
"""
JAX_COLD, JAX_WARM = {"hits": 0, "compiled": 2, "warnings": 0}, {"hits": 2, "compiled": 0, "warnings": 0}
INDUCTOR_PRELUDE = """
import json, os, pathlib, sys
import farm, torch
from torch._dynamo.utils import counters
from torch._inductor import codecache, config, cpu_vec_isa, remote_cache

farm.share_inductor_cache()

def take_counts():
    log = pathlib.Path(os.environ["TMPDIR"], "compiler.log")
    commands = log.read_text().splitlines() if log.exists() else []
    log.unlink(missing_ok=True)
    counts = {
        "graphs": [counters["inductor"][f"fxgraph_cache_{each}"] for each in ("hit", "miss")],
        "autograd": [counters["aot_autograd"][f"autograd_cache_{each}"] for each in ("hit", "miss")],
        "compiles": sum(" -o " in command for command in commands),
    }
    counters.clear()
    return counts
"""


def _run(script, folder, *arguments, **environment):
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


def run_jax(server, folder, scale, **settings):
    """Return JAX's own counts for two small functions, which `scale` makes differ from other tests'."""
    return _run(JAX_PROGRAM, folder, scale, **{"FARM_SERVER": server.url, "FARM_TOKEN": server.writer} | settings)


def run_inductor(server, folder, script, **settings):
    """Run a script that may call `take_counts`, for Inductor's own counts and the number of the compiler's runs."""
    compiler = folder / "g++"
    compiler.write_text(f'#!/bin/sh\necho "$@" >> "$TMPDIR/compiler.log"\nexec {need_program("g++")} "$@"\n')
    compiler.chmod(0o755)
    defaults = {"FARM_SERVER": server.url, "FARM_TOKEN": server.writer, "CXX": str(compiler)}
    return _run(INDUCTOR_PRELUDE + script, folder, **defaults | settings)
