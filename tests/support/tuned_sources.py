"""A kind of source for the tuner's tests. Its candidates really hang, crash or go wrong, and its clock is a script."""

import ctypes
import dataclasses

from farm.tuning.kinds import ScheduledKernels
from farm.tuning.runs import ProgramRun
from tests.support import function
from workers.spec.tuning import Tunable

VECTOR = "tensor<8xf32>"
_DOUBLE = f"%y0 = stablehlo.add %x0, %x0 : {VECTOR}"
_BODIES = {
    "wrong": f"%y0 = stablehlo.multiply %x0, %x0 : {VECTOR}",
    "invalid": f"%y0 = stablehlo.nonsense %x0 : {VECTOR}",
    "hangs": f"""%y0 = stablehlo.while(%v = %x0) : {VECTOR} cond {{
        %first = stablehlo.slice %v [0:1] : ({VECTOR}) -> tensor<1xf32>
        %one = stablehlo.reshape %first : (tensor<1xf32>) -> tensor<f32>
        %same = stablehlo.compare EQ, %one, %one : (tensor<f32>, tensor<f32>) -> tensor<i1>
        stablehlo.return %same : tensor<i1>
      }} do {{
        %next = stablehlo.sine %v : {VECTOR}
        stablehlo.return %next : {VECTOR}
      }}""",
}
# These are the seconds that a way takes while it is being tuned, and in the final program.
_SECONDS = {"fast": (0.5, 0.5), "slow": (2, 2), "harms_neighbour": (0.25, 1.5)}


class Ways(ScheduledKernels):
    """Each of the program's kernels has these ways to be built. The entry's name says which were chosen."""

    runner = f"{__name__}:ScriptedRun"

    def __init__(self, **ways):
        self._ways = ways
        self.built = []

    def with_choices(self, kernel, target, choices, *, is_final):
        ways = [choices.get(name, {"way": "usual"})["way"] for name in self._ways]
        body = next((_BODIES[way] for way in ways if way in _BODIES), _DOUBLE)
        name = ".".join(["final" if is_final else "trial", *ways])
        self.built.append(name)
        return dataclasses.replace(kernel, source=function([VECTOR], [VECTOR], body).replace("main", name).encode())

    def tunables(self, kernel, metadata):
        return [
            Tunable(name=name, shape="8", default={"way": "usual"}, others=[{"way": way} for way in ways])
            for name, ways in self._ways.items()
        ]


class ScriptedRun(ProgramRun):
    def results(self, program):
        if "crashes" in program.metadata["signature"]["entry"]:
            ctypes.string_at(0)
        return super().results(program)

    def sample(self, program):
        step, *ways = program.metadata["signature"]["entry"].split(".")
        seconds = [_SECONDS.get(way, (1, 1))[step == "final"] for way in ways]
        return [sum(seconds), *seconds]
