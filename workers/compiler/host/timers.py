"""The timers that a CPU's host code keeps with the option `for_tuning`: the nanoseconds spent in each of its kernels.

The kernels themselves are the ones of any other build, so they are timed among their real neighbours and values.
"""

from collections.abc import Callable

from workers.compiler.ir.contexts import back
from workers.compiler.tools import llvm
from workers.spec.tuning import TIMERS

_READ_CLOCK = "farm_add_clock"
# Clock 1 is CLOCK_MONOTONIC. Subtracting it before a kernel and adding it afterwards leaves the time between.
_CODE = """
@timers = internal global [{count} x i64] zeroinitializer
declare i32 @clock_gettime(i32, ptr)

define weak ptr @{timers}() nounwind {{
  ret ptr @timers
}}

define weak hidden void @{read_clock}(i64 %number, i64 %sign) nounwind {{
  %now = alloca [2 x i64]
  %status = call i32 @clock_gettime(i32 1, ptr %now)
  %seconds = load i64, ptr %now
  %second_word = getelementptr i64, ptr %now, i64 1
  %fraction = load i64, ptr %second_word
  %whole = mul i64 %seconds, 1000000000
  %nanoseconds = add i64 %whole, %fraction
  %change = mul i64 %nanoseconds, %sign
  %timer = getelementptr i64, ptr @timers, i64 %number
  %before = load i64, ptr %timer
  %after = add i64 %before, %change
  store i64 %after, ptr %timer
  ret void
}}
"""


def declare_timers() -> None:
    back.declare(_READ_CLOCK, ["i64", "i64"])


def timed(number: int, emit_call: Callable[[], None]) -> None:
    """Emit a kernel's call between two readings of the clock."""
    back.call(_READ_CLOCK, [back.constant(number), back.constant(-1)])
    emit_call()
    back.call(_READ_CLOCK, [back.constant(number), back.constant(1)])


def timers_object(count: int, machine: llvm.Machine) -> bytes:
    code = _CODE.format(count=count, timers=TIMERS, read_clock=_READ_CLOCK)
    return llvm.emit_object(llvm.parse(code, machine), machine)
