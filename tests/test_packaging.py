import os
import subprocess
import sys
import zipfile

from tests.support import ROOT


def test_the_wheel_alone_builds_and_runs_the_first_example(tmp_path, home):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")

    def python(*arguments):
        environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
        return subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, env=environment, text=True)

    assert python("-c", "import farm; print(farm.__file__)").startswith(str(tmp_path / "site"))
    assert "12 compiled, 0 failed" in python("-m", "kernel_farm", "build", ROOT / "examples/first", "-o", "out")
    assert "[-3. -1.  1.  3.  5.]" in python(ROOT / "examples/first/use.py", "out")
