"""Building C programs against linked kernels, and the vendors' tools for reading those."""

import importlib.metadata
import os
import re
import shutil
import subprocess
from pathlib import Path

from farm.project.templates import fill, template_for
from tests.support import FARM, need_program
from tests.support.launcher import run_script
from workers.spec.toolchain import tool_path

SUB = fill(template_for("Sub"), "f32", "f32").decode()
LEAK_CHECK = (
    "valgrind",
    "--quiet",
    "--leak-check=full",
    "--errors-for-leak-kinds=definite,indirect",
    "--error-exitcode=99",
)


def output_of(*command, cwd=None, input=None, **environment):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, input=input, env={**os.environ, **environment}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def cc(*arguments, cwd):
    output_of(need_program("cc"), *arguments, cwd=cwd)


def stand_in_drivers(folder):
    """Build the fake GPU driver library into the subfolders `cuda` and `hip`."""
    for vendor in ("cuda", "hip"):
        (folder / vendor).mkdir()
    cc("-shared", "-fPIC", Path(__file__).with_name("stand_in_driver.c"), "-o", "cuda/libcuda.so.1", cwd=folder)
    shutil.copy(folder / "cuda/libcuda.so.1", folder / "hip/libamdhip64.so.7")


def leak_checked(*command, **more):
    need_program("valgrind")
    return output_of(*LEAK_CHECK, *command, **more)


def llvm_tool(name, *arguments, cwd=None):
    return output_of(tool_path("objcopy").with_name(f"llvm-{name}"), *arguments, cwd=cwd)


def symbols(path, *which):
    return set(llvm_tool("nm", "--extern-only", "--just-symbol-name", *which, path).split())


def cuobjdump(*arguments, cwd=None):
    program = importlib.metadata.distribution("nvidia-cuda-cuobjdump").locate_file("nvidia/cu13/bin/cuobjdump")
    return output_of(program, *arguments, cwd=cwd)


def nvidia_images(path):
    """List the NVIDIA images in a file, such as `sm_80.cubin` and `sm_90.ptx`."""
    return sorted(re.findall(r"\.(sm_\w+\.(?:cubin|ptx))", cuobjdump("--list-elf", "--list-ptx", path)))


def tf_to_kernel(folder, *flags, source=SUB):
    (folder / "op.mlir").write_text(source)
    done = run_script([Path(FARM).with_name("tf_to_kernel"), "--input=op.mlir", "--output=op.o", *flags], folder)
    assert "Traceback" not in done.stderr, done.stderr
    return done
