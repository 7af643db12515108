"""A small project that real Bazel builds with no network, other than its remote cache."""

import os
import re
import subprocess
import tempfile
from pathlib import Path

from tests.support import need_program, sha256

# Every file is random, so two builds agree on one only if it came from the cache.
_RULES = """
def _made(context):
    file = context.actions.declare_file(context.attr.name)
    tree = context.actions.declare_directory(context.attr.name + ".d")
    command = "echo said; (head -c $3 /dev/urandom; cat /dev/null ${@:4}) > $1"
    command += "; mkdir -p $2/inner; echo $3 > $2/inner/size; touch $2/empty"
    inputs = [each for each in context.files.srcs if not each.is_directory]
    arguments = [file.path, tree.path, str(context.attr.bytes)] + [each.path for each in inputs]
    context.actions.run_shell(inputs = inputs, outputs = [file, tree], command = command, arguments = arguments)
    return [DefaultInfo(files = depset([file, tree]))]

made = rule(implementation = _made, attrs = {"bytes": attr.int(), "srcs": attr.label_list()})
"""
_TARGETS = """
load(":rules.bzl", "made")
platform(name = "here")
made(name = "small", bytes = 100)
made(name = "large", bytes = 9000000)
made(name = "derived", bytes = 5, srcs = [":large"])
"""
ACTIONS = 3


class BazelProject:
    def __init__(self, folder, cache_url):
        self._folder, self._project = folder, folder / "project"
        self._project.mkdir()
        (tools := folder / "tools").mkdir()
        for name, text in {"MODULE.bazel": "", "rules.bzl": _RULES, "BUILD": _TARGETS}.items():
            (self._project / name).write_text(text)
        # Bazel's own tools depend on modules from a registry on the internet, and these rules need none of them.
        (tools / "MODULE.bazel").write_text('module(name = "bazel_tools")')
        self._flags = [
            f"--registry=file://{tools}",
            f"--override_repository=bazel_tools={tools}",
            "--repository_disable_download",
            "--host_platform=//:here",
            "--platforms=//:here",
            "--incompatible_autoload_externally=",
            f"--remote_cache={cache_url}",
        ]

    def build(self, token, *flags, warning=None):
        """Build in a new output folder. Return the number of hits, and the digest of each file that is there."""
        flags = [*self._flags, f"--remote_header=Authorization=Bearer {token}", *flags]
        # From a file, since conda-forge's launcher splits its arguments at spaces.
        (self._project / ".bazelrc").write_text("".join(f"build '{flag}'\n" for flag in flags))
        java = Path(need_program("java")).resolve().parent.parent
        # Most of so short a run would go to Java's optimizing compiler.
        start = [f"--output_base={tempfile.mkdtemp(dir=self._folder)}", "--host_jvm_args=-XX:TieredStopAtLevel=1"]
        done = subprocess.run(
            [need_program("bazel"), *start, "build", "//:small", "//:large", "//:derived"],
            cwd=self._project,
            env={"PATH": os.environ["PATH"], "HOME": str(self._project), "JAVA_HOME": str(java)},
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == 0, done.stderr
        warnings = re.findall(r"(?i)WARNING: .*remote.*", done.stderr)
        assert [warning in each for each in warnings] == [True] if warning else not warnings, done.stderr
        outputs = self._project / "bazel-bin"
        files = {str(path.relative_to(outputs)): path for path in outputs.rglob("*") if path.is_file()}
        hits = re.search(r"(\d+) remote cache hit|$", done.stderr)[1]
        return int(hits or 0), {name: sha256(path.read_bytes()) for name, path in files.items()}
