"""Counts the launches in a program for a GPU, without compiling its kernels."""

from workers.compiler.chains import front_chain
from workers.compiler.frontend.parse.stage import parse_program
from workers.compiler.runner import Runner
from workers.spec.messages import CompileRequest
from workers.spec.options import Options


def launches_in(source, target="sm_80"):
    """Each place in the host program counts once, so both sides of a branch count, and a loop's body counts once."""
    source = source.encode() if isinstance(source, str) else source
    chain = front_chain(parse_program(source), CompileRequest.of(target, Options()))
    (results,) = Runner(source, lambda *_: None).run([chain])
    return sum(map(len, results["loops"].value.launches))
