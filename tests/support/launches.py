"""Counts the launches in a program for a GPU, without compiling its kernels."""

import subprocess
import sys


def launches_in(source):
    """Each place in the host program counts once, so both sides of a branch count, and a loop's body counts once."""
    # In a process that has imported JAX, MLIR's bindings are ten times slower.
    done = subprocess.run([sys.executable, "-P", __file__], input=source, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return int(done.stdout)


def _main():
    from workers.compiler.chains import front_chain
    from workers.compiler.frontend.parse.stage import parse_program
    from workers.compiler.runner import Runner
    from workers.spec.messages import CompileRequest
    from workers.spec.options import Options

    source = sys.stdin.buffer.read()
    chain = front_chain(parse_program(source), CompileRequest.of("sm_80", Options()))
    (results,) = Runner(source, lambda *_: None).run([chain])
    print(sum(map(len, results["loops"].value.launches)))


if __name__ == "__main__":
    _main()
