"""Triton projects for tests."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

HEADER = "import triton\nimport triton.language as tl\n"
SCALE = """
@triton.jit
def scale(x, y, count, stride, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at * stride, at < count) * 3, at < count)
"""
SIGNATURE = 'signature = { x = "*fp32", y = "*fp32", count = "i32:16", stride = 1 }'


def write_project(folder, keys, targets=("sm_80",), **files):
    """Write a manifest with one table for kernel.py. Each keyword is a module, which gets Triton's imports."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in ({"kernel": SCALE} | files).items():
        (folder / f"{name}.py").write_text(HEADER + text)
    (folder / "farm.toml").write_text(f'targets = {list(targets)}\n[[kernel]]\nsource = "kernel.py"\n{keys}\n')
    return folder


def copy_example(folder):
    return shutil.copytree(ROOT / "examples" / "triton", folder)


def run_python(project, program, *arguments, **environment):
    """Run a program of the user's beside the project's modules, and return the JSON that it prints."""
    command, variables = [sys.executable, "-W", "ignore", "-c", program, *arguments], os.environ | environment
    done = subprocess.run(command, cwd=project, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(autouse=True)
def triton_cache(tmp_path, monkeypatch):
    """Import this into a test module, so that its builds fill a cache of their own."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    return tmp_path / "triton"
