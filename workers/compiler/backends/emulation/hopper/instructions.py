"""The table of Hopper's instructions. Each row emits, into the kernel, calls of the routines that model it.

These do not fit `ptx_instructions`, because their operands vary in number and kind. A row is a regular expression for
the opcode, in which a dot is literal, and a method that takes the operands' text and the pattern's named groups.
"""

import re
from collections.abc import Callable, Iterator, Sequence

from workers.compiler.backends.emulation import device
from workers.compiler.backends.emulation.device import Exchange, NotModelled
from workers.compiler.backends.emulation.hopper import barriers, ordering, routines, state, tma, wgmma
from workers.compiler.backends.emulation.hopper.registers import Operands, RegisterGuard, registers_in
from workers.compiler.backends.emulation.hopper.state import GLOBAL, SHARED, this_thread
from workers.compiler.backends.emulation.ptx_syntax import Function, Instruction, PtxModule, Scope
from workers.compiler.backends.emulation.values import BOOL, U32, U64, Value, call, constant, emit, pointer
from workers.compiler.backends.simulator.runtime.build import record_types

# A block is its own cluster here, so scopes make no difference, and nor do orderings that are the default.
_IGNORED = re.compile(r"\.(cta|cluster|gpu|sys|sync|aligned|tile|L2::cache_hint|b1024)(?=\.|$)")
_SHARED = "shared(::cta|::cluster)?"
_MBARRIER = f"(.acquire|.release|(?P<relaxed>.relaxed))?(.{_SHARED})?.b64"
_ELEMENT = "|".join(wgmma.ELEMENT_TYPES)


def _instructions_in(scope: Scope) -> Iterator[Instruction]:
    for item in scope:
        if isinstance(item, Instruction):
            yield item
        elif isinstance(item, list):
            yield from _instructions_in(item)


def _row_for(instruction: Instruction) -> tuple[Callable[..., None], dict[str, str]] | None:
    """Return the method that translates an instruction, with its keyword arguments, if it is one of this table's."""
    opcode = instruction.opcode
    # `ptx_instructions` has the barrier of the whole block, which checks that all threads come to the same place.
    if not opcode.startswith(_FAMILIES) or (opcode.startswith("bar") and instruction.operands == ["0"]):
        return None
    for pattern, method in _ROWS.items():
        if match := re.fullmatch(pattern.replace(".", r"\."), _IGNORED.sub("", opcode)):
            return method, match.groupdict()
    return None


def is_needed(module: PtxModule) -> bool:
    return any(_row_for(each) for function in module.functions.values() for each in _instructions_in(function.body))


def support_code() -> str:
    """Return the LLVM IR that must be in a module with any of these instructions."""
    return "\n".join([record_types(), state.DECLARATIONS, routines.definitions()])


class Hopper:
    """Translates these instructions in one function. Creating it emits what the function must do first."""

    def __init__(self, function: Function, operands: Operands) -> None:
        self._read, self._write = operands.read, operands.write
        self._guard = RegisterGuard(list(_instructions_in(function.body)), operands)
        if function.is_kernel:
            ordering.start_block(this_thread())

    def translate(self, instruction: Instruction) -> bool:
        """Emit the checks of an instruction's registers. If it is in this table, emit it too, and return True."""
        if not instruction.opcode.startswith("wgmma"):
            self._guard.before(instruction)
        if row := _row_for(instruction):
            method, groups = row
            method(self, *instruction.operands, **groups)
        return bool(row)

    def _address(self, operand: str) -> Value:
        return emit(U64, f"ptrtoint {self._read(operand, pointer(0))} to i64")

    def _shared(self, operand: str) -> Value:
        return self._address(operand) & 2**32 - 1

    def _meet_warp(self) -> None:
        device.warp_barrier(constant(U32, -1))

    def multiply(self, d: str, a: str, b: str, keeps: str, *options: str, **groups: str) -> None:
        """Translate `wgmma.mma_async`. Floats have two signs in `options`, and 16-bit ones then their transposes."""
        n, k = int(groups["n"]), int(groups["k"])
        type_a, type_b = (wgmma.type_number(groups[each]) for each in ("type_a", "type_b"))
        add = wgmma.ACCUMULATORS.get(
            f"satfinite.{groups['sum']}" if groups["early"] or groups["late"] else groups["sum"]
        )
        if not add or n % 8 or n > 256 or k * wgmma.ELEMENT_TYPES[groups["type_a"]].bits != 256:
            raise NotModelled(f"a wgmma of shape m64n{n}k{k} on {groups['type_a']}")
        sign_a, sign_b = (self._read(each, U32) for each in options[:2] or ("1", "1"))
        transposes = [self._read(each, U32) for each in options[2:] or ("0",)]
        accumulators, fragments = registers_in(d), registers_in(a) if a[0] == "{" else []
        self._guard.check_reads(fragments)
        for number, name in enumerate(fragments):
            wgmma.offer_fragment(this_thread(), number, self._read(name, U32))
        self._meet_warp()
        me = this_thread()
        if fragments:
            wgmma.a_from_registers(me, type_a, k)
        else:
            wgmma.a_from_memory(me, self._read(a, U64), type_a, k, transposes[0])
        wgmma.multiply(me, self._read(b, U64), type_b, k, transposes[-1], n, sign_a * sign_b, self._read(keeps, BOOL))
        for number, name in enumerate(accumulators):
            self._write(name, add(me, number, self._read(name, U32)).to(U32))
        self._guard.tag([*accumulators, *fragments], wgmma.current_group(me))

    def commit_multiplies(self) -> None:
        self._meet_warp()
        wgmma.commit_group(this_thread())

    def wait_for_multiplies(self, pending: str) -> None:
        self._meet_warp()
        wgmma.wait_group(this_thread(), self._read(pending, U32))

    def initialize(self, address: str, count: str, **_: str) -> None:
        barriers.initialize(this_thread(), self._shared(address), self._read(count, U32))

    def invalidate(self, address: str, **_: str) -> None:
        barriers.invalidate(this_thread(), self._shared(address))

    def arrive(self, token: str, address: str, count: str = "1", *, expects: str, relaxed: str) -> None:
        """Translate `mbarrier.arrive`. With `.expect_tx`, the count is of bytes, and there is one arrival."""
        barrier, amount = barriers.find(this_thread(), self._shared(address)), self._read(count, U32)
        arrivals, bytes_due = (constant(U32, 1), amount) if expects else (amount, constant(U32, 0))
        self._write(token, barriers.update(this_thread(), barrier, arrivals, bytes_due, not relaxed))

    def expect(self, address: str, count: str, **_: str) -> None:
        barrier = barriers.find(this_thread(), self._shared(address))
        barriers.update(this_thread(), barrier, 0, self._read(count, U32), 0)

    def try_wait(self, done: str, address: str, phase: str, _time_limit: str = "") -> None:
        """Translate a wait for a parity, or for the token of an arrival, which is the number of its phase."""
        self._write(done, barriers.try_wait(self._shared(address), self._read(phase, U32)))

    def named_barrier(self, number: str, count: str = "0", *, arrives: str) -> None:
        barriers.meet(self._read(number, U32), self._read(count, U32), waits=not arrives)

    def elect(self, targets: str, lanes: str) -> None:
        """Translate `elect.sync`, which here picks the lowest lane."""
        present = Exchange(constant(U32, 0), self._read(lanes, U32)).lanes
        leader = call("llvm.cttz", U64, present, constant(BOOL, 0)).to(U32)
        number, is_leader = targets.split("|")
        self._write(number, leader)
        self._write(is_leader, leader.equals(device.lane_id()))

    def replace(self, address: str, *operands: str, field: str, shared: str) -> None:
        """Translate `tensormap.replace`, whose value follows a dimension if the field has one for each."""
        dimension = self._read(operands[0], U32) if len(operands) == 2 else 0
        origin, at = (SHARED, self._shared(address)) if shared else (GLOBAL, self._address(address))
        tma.replace(this_thread(), origin, at, tma.FIELDS.index(field), dimension, self._read(operands[-1], U64))

    def publish(self, target: str, source: str, _size: str) -> None:
        self._meet_warp()
        tma.publish(this_thread(), self._address(target), self._shared(source))
        self._meet_warp()

    def acquire_map(self, address: str, _size: str) -> None:
        tma.acquire_map(this_thread(), self._address(address))

    def _box(self, operand: str) -> Sequence[Value | int]:
        """Set the coordinates of an operand such as `[%rd1,{%r1,%r2}]`, and return its tensor map and their number."""
        tensor_map, coordinates = operand[1:-2].split(",{")
        for axis, each in enumerate(coordinates.split(",")):
            tma.set_coordinate(this_thread(), axis, self._read(each, U32))
        return self._address(f"[{tensor_map}]"), coordinates.count(",") + 1

    def load(self, target: str, box: str, mbarrier: str, _cache_policy: str = "") -> None:
        tma.load(this_thread(), self._shared(target), *self._box(box), self._shared(mbarrier))

    def store(self, box: str, source: str, _cache_policy: str = "") -> None:
        tma.store(this_thread(), self._shared(source), *self._box(box))

    def wait_for_stores(self, pending: str) -> None:
        tma.wait_for_stores(this_thread(), self._read(pending, U32))


def _calling(routine: routines.routine) -> Callable[[Hopper], None]:
    def translate(_: Hopper) -> None:
        routine(this_thread())

    return translate


_ROWS: dict[str, Callable[..., None]] = {
    rf"wgmma.mma_async.m64n(?P<n>\d+)k(?P<k>\d+)(?P<early>.satfinite)?.(?P<sum>f32|f16|s32)"
    f".(?P<type_a>{_ELEMENT}).(?P<type_b>{_ELEMENT})(?P<late>.satfinite)?": Hopper.multiply,
    "wgmma.fence": _calling(wgmma.fence),
    "wgmma.commit_group": Hopper.commit_multiplies,
    "wgmma.wait_group": Hopper.wait_for_multiplies,
    f"mbarrier.init{_MBARRIER}": Hopper.initialize,
    f"mbarrier.inval{_MBARRIER}": Hopper.invalidate,
    f"mbarrier.arrive(?P<expects>.expect_tx)?{_MBARRIER}": Hopper.arrive,
    f"mbarrier.expect_tx{_MBARRIER}": Hopper.expect,
    f"mbarrier.(try|test)_wait(.parity)?(.acquire)?(.{_SHARED})?.b64": Hopper.try_wait,
    "(bar|barrier)(?P<arrives>.arrive)?": Hopper.named_barrier,
    "elect": Hopper.elect,
    f"tensormap.replace.(?P<field>{'|'.join(tma.FIELDS)})(.global|(?P<shared>.shared::cta)).b(32|64)": Hopper.replace,
    "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release": Hopper.publish,
    "fence.proxy.tensormap::generic.release": _calling(tma.release_maps),
    "fence.proxy.tensormap::generic.acquire": Hopper.acquire_map,
    f"fence.proxy.async(.{_SHARED})?": _calling(ordering.fence_async_proxy),
    f"cp.async.bulk.tensor.[1-5]d.{_SHARED}.global.mbarrier::complete_tx::bytes": Hopper.load,
    "cp.async.bulk.tensor.[1-5]d.global.shared::cta.bulk_group": Hopper.store,
    "cp.async.bulk.commit_group": _calling(tma.commit_stores),
    "cp.async.bulk.wait_group(.read)?": Hopper.wait_for_stores,
    # These change only speed, the share of registers, or what other blocks of a cluster see.
    "setmaxnreg.(inc|dec).u32|prefetch(.global)?.tensormap|fence.mbarrier_init.release|fence.proxy.async.global": (
        lambda *_: None
    ),
}
_FAMILIES = ("wgmma", "mbarrier", "bar", "elect", "tensormap", "fence", "cp.async.bulk", "setmaxnreg", "prefetch")
