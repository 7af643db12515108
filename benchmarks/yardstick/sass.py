"""Decodes a cubin for sm_80 or sm_90, through nvdisasm, into functions that `warps` can run."""

import importlib.metadata
import io
import re
import struct
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from elftools.elf.elffile import ELFFile

from benchmarks.yardstick.banks import adjacent_groups
from benchmarks.yardstick.sass_arithmetic import WARP_SIZE, ZERO, following, model, predicates_in, source
from benchmarks.yardstick.warps import (
    UNKNOWN,
    Effect,
    Flow,
    Function,
    Instruction,
    Lanes,
    Launch,
    Parameter,
    Reader,
    SharedAccess,
    Warp,
    assign,
    computed,
    constant,
    register,
    unknown,
)

_FLOWS = {"BRA": Flow.BRANCH, "CALL": Flow.CALL, "RET": Flow.RETURN, "EXIT": Flow.EXIT, "BPT": Flow.EXIT}
_FLOWS |= dict.fromkeys(("BSYNC", "WARPSYNC", "BAR"), Flow.JOIN)
_PREDICATE, _REGISTER = re.compile(r"U?P[0-6T]"), re.compile(r"U?R(\d+|Z)")
_WARPS_IN_WARPGROUP = 4
_CALL_RESULTS: dict[str, Reader] = {f"R{number}": unknown for number in range(4, 8)}
# These are the tags of EIATTR_PARAM_CBANK, EIATTR_FRAME_SIZE, EIATTR_KPARAM_INFO and EIATTR_REGCOUNT in `.nv.info`.
_PARAMETER_BANK, _FRAME_SIZE, _PARAMETER, _REGISTER_COUNT = 0x0A, 0x11, 0x17, 0x2F
_SIZED_FORMAT = 4
# From sm_90 on, a function's shared memory includes the driver's part, which an estimate of occupancy adds by itself.
_RESERVED_SYMBOL, _RESERVED_BYTES = ".nv.reservedSmem.offset0", 1024


def decode_cubin(cubin: bytes) -> dict[str, Function]:
    nvdisasm = importlib.metadata.distribution("nvidia-cuda-nvdisasm").locate_file("nvidia/cu13/bin/nvdisasm")
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [str(nvdisasm), "--print-code", "--no-dataflow", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    _, *parts = re.split(r"^\.text\.(\S+):$", listing, flags=re.MULTILINE)
    elf = ELFFile(io.BytesIO(cubin))
    return {name: _function(elf, name, text) for name, text in zip(parts[::2], parts[1::2], strict=True)}


def _function(elf: ELFFile, name: str, listing: str) -> Function:
    instructions: list[Instruction] = []
    labels = {}
    for line in listing.splitlines():
        if match := re.match(r"\s+/\*[0-9a-f]+\*/\s+(.*?)\s*;", line):
            instructions.append(decode(match[1]))
        elif line.endswith(":"):
            labels[line[:-1]] = len(instructions)
    for instruction in instructions:
        if instruction.flow is Flow.CALL and instruction.target not in labels:
            # This calls another function, such as the slow path of a division, whose results are not followed.
            instruction.flow, instruction.effect = Flow.NEXT, assign(_CALL_RESULTS, lambda _: False)
    parameters = _parameters(elf, name)

    def start(warp: Warp, launch: Launch, block: Sequence[int], threads: Lanes) -> None:
        warp.store_bytes("c", 0, struct.pack("<6I", launch.threads, 1, 1, *launch.grid))
        for parameter, argument in zip(parameters, launch.arguments, strict=False):
            warp.store_bytes("c", parameter.offset, parameter.bytes_of(argument))
        for axis, position, thread in zip("XYZ", block, (threads, 0, 0), strict=True):
            warp[f"SR_CTAID.{axis}"], warp[f"SR_TID.{axis}"] = position, thread
        warp["SR_LANEID"], warp["SR_CgaCtaId"] = warp.lanes, 0
        # A 16-bit value may share a register with bits that were never written, and that change no result.
        for number in range(registers):
            warp[f"R{number}"] = 0

    symbols = [each.name for each in elf.get_section_by_name(".symtab").iter_symbols()]
    symbol = symbols.index(name)
    figures = {tag: data for tag, data in _attributes(elf, ".nv.info") if data[:4] == struct.pack("<I", symbol)}
    registers, frame = (int.from_bytes(figures[tag][4:], "little") for tag in (_REGISTER_COUNT, _FRAME_SIZE))
    section = elf.get_section_by_name(f".nv.shared.{name}")
    shared = max(section["sh_size"] - _RESERVED_BYTES * (_RESERVED_SYMBOL in symbols), 0) if section else 0
    return Function(instructions, labels, WARP_SIZE, parameters, start, registers, frame, shared)


def _attributes(elf: ELFFile, section: str) -> Iterator[tuple[int, bytes]]:
    data, at = elf.get_section_by_name(section).data(), 0
    while at < len(data):
        form, tag, size = struct.unpack_from("<BBH", data, at)
        size = size if form == _SIZED_FORMAT else 0
        yield tag, data[at + 4 : at + 4 + size]
        at += 4 + size


def _parameters(elf: ELFFile, name: str) -> list[Parameter]:
    """Return where each parameter lies in the constant bank."""
    attributes = list(_attributes(elf, f".nv.info.{name}"))
    base = sum(struct.unpack("<IHH", data)[1] for tag, data in attributes if tag == _PARAMETER_BANK)
    described = sorted(struct.unpack("<IHHI", data)[1:] for tag, data in attributes if tag == _PARAMETER)
    return [Parameter(base + offset, flags >> 18) for _, offset, flags in described]


def decode(text: str) -> Instruction:
    match = re.fullmatch(r"(?:@(\S+)\s+)?(\S+)\s*(.*)", text.replace(".reuse", ""))
    assert match
    name, *modifiers = match[2].split(".")
    operands = match[3].split(", ") if match[3] else []
    instruction = Instruction(text, guard=source(match[1]) if match[1] else None, flow=_FLOWS.get(name, Flow.NEXT))
    if name in ("BRX", "JMP", "JMX"):
        raise NotImplementedError(f"the indirect branch `{text}` cannot be followed")
    if instruction.flow in (Flow.BRANCH, Flow.CALL):
        instruction.target = operands[-1].strip("`()")
        if len(operands) > 1 or "DIV" in modifiers:
            # BRA.DIV leaves for a slower copy of the code if the warp has diverged, which it has not in a main loop.
            condition = ZERO if "DIV" in modifiers else source(operands[0]) if "P" in operands[0] else source("PT")
            instruction.guard = computed(np.bitwise_and, condition, instruction.guard or source("PT"))
    elif instruction.flow is Flow.NEXT:
        instruction.effect = _effect(name, modifiers, operands)
        _describe_work(instruction, name, modifiers, operands)
    return instruction


def _access_bytes(modifiers: Sequence[str]) -> int:
    sizes = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16}
    return next((sizes[each] for each in modifiers if each in sizes), 4)


def _matrix_shape(modifiers: Sequence[str]) -> tuple[int, int, int]:
    shape = next(each for each in modifiers if each[0].isdigit())
    match = re.fullmatch(r"(\d+)x(\d+)x(\d+)", shape) or re.fullmatch(r"(16|8)(8)(\d+)", shape)
    assert match
    return int(match[1]), int(match[2]), int(match[3])


def _matrices(modifiers: Sequence[str]) -> int:
    """Return how many 8 by 8 matrices an LDSM or an STSM moves."""
    return int(modifiers[-1]) if modifiers[-1] in ("2", "4") else 1


def _result_words(name: str, modifiers: Sequence[str]) -> int:
    if name.endswith("MMA"):
        m, n, _ = _matrix_shape(modifiers)
        lanes = WARP_SIZE * (_WARPS_IN_WARPGROUP if name.endswith("GMMA") else 1)
        return m * n * (8 if name == "DMMA" else 2 if "F16" in modifiers else 4) // (4 * lanes)
    if name == "LDSM":
        return _matrices(modifiers)
    is_conversion = name in ("F2F", "F2I", "I2F", "FRND") and any(each.endswith("64") for each in modifiers)
    if is_conversion or "WIDE" in modifiers or name in ("DADD", "DMUL", "DFMA"):
        return 2
    return 2 if name == "CS2R" and "32" not in modifiers else max(_access_bytes(modifiers) // 4, 1)


def _effect(name: str, modifiers: Sequence[str], operands: Sequence[str]) -> Effect | None:
    words = _result_words(name, modifiers)
    if name in ("STL", "LDL"):
        return _stack_effect(name, modifiers, operands, words)
    if name in ("VOTE", "VOTEU") and len(operands) == 2:
        return _vote(operands[0], source(operands[1]), all if "ALL" in modifiers else any)
    # The results come first: at most one register, with any predicates on either side of it.
    only_predicates = name.endswith(("SETP", "PLOP3", "FCHK"))
    kinds = "".join("p" if _PREDICATE.fullmatch(x) else "r" if _REGISTER.fullmatch(x) else "-" for x in operands)
    match = re.match("p{0,2}" if only_predicates else "p?r" if name == "ELECT" else "p?(rp{0,2})?", kinds)
    assert match
    results, sources = operands[: match.end()], operands[match.end() :]
    names = [following(each, word) for each in results if _REGISTER.fullmatch(each) for word in range(words)]
    names += [each for each in results if _PREDICATE.fullmatch(each)]
    if name == "R2P":
        names, sources = [f"P{at}" for at in predicates_in(operands[2])], operands[1:]
    # A wait for an mbarrier is taken to succeed at once. An instruction of the uniform pipe starts with a U.
    values = [source("PT")] if "TRYWAIT" in modifiers else model(name.removeprefix("U"), modifiers, sources)
    written = {each: values[at] if at < len(values) else unknown for at, each in enumerate(names)}
    return assign(written, lambda each: each.startswith("U")) if written else None


def _stack_effect(name: str, modifiers: Sequence[str], operands: Sequence[str], words: int) -> Effect:
    """Follow a spilled register through the stack, so that an address stays known."""
    data, address = operands if name == "LDL" else reversed(operands)
    match = re.fullmatch(r"\[R1(?:\+(0x\w+))?\]", address)
    slots = [f"stack{int(match[1] or '0', 16) + 4 * word}" for word in range(words)] if match else []
    is_exact = slots and _access_bytes(modifiers) >= 4
    if name == "STL":
        written = {slot: source(data, word) if is_exact else unknown for word, slot in enumerate(slots)}
    else:
        written = {following(data, word): register(slots[word]) if is_exact else unknown for word in range(words)}
    return assign(written, lambda _: False)


def _vote(result: str, predicate: Reader, combine: Callable[[Lanes], bool]) -> Effect:
    def run(warp: Warp, enabled: Lanes | None) -> None:
        votes = predicate(warp) if enabled is None else predicate(warp)[enabled != 0]
        if len(votes):
            warp[result] = UNKNOWN if votes.min() < 0 else int(combine(votes))

    return run


def _address(operand: str) -> Reader:
    def term(text: str) -> Reader:
        name, _, scale = text.partition(".X")
        return computed(lambda x: x * int(scale), source(name)) if scale else source(name)

    return computed(lambda *terms: sum(terms), *map(term, operand.strip("[]").split("+")))


def _describe_work(instruction: Instruction, name: str, modifiers: Sequence[str], operands: Sequence[str]) -> None:
    size = _access_bytes(modifiers)
    if name.endswith("GMMA"):
        m, n, k = _matrix_shape(modifiers)
        instruction.flops = 2 * m * n * k // _WARPS_IN_WARPGROUP
        # Each row of an operand is 32 bytes, whatever its type. The left operand may be in registers.
        rows = n + (m if operands[1].startswith("gdesc") else 0)
        instruction.operand_bytes_from_shared = 32 * rows // _WARPS_IN_WARPGROUP
    elif name.endswith("MMA"):
        m, n, k = _matrix_shape(modifiers)
        instruction.flops = 2 * m * n * k
    elif name in ("LDS", "STS", "LDSM", "STSM", "LDGSTS", "ATOMS"):
        size, lanes = (16, 8 * _matrices(modifiers)) if name.endswith("SM") else (size, WARP_SIZE)
        address = _address(next(operand for operand in operands if operand.startswith("[")))
        instruction.shared = [SharedAccess(address, size, adjacent_groups(lanes, size), name in ("LDS", "LDSM"))]
    elif name == "SYNCS" and modifiers[0] == "ARRIVE" and not any(each.endswith("T0") for each in modifiers):
        # The size of a TMA copy is in its tensor map, but the kernel must also tell an mbarrier to expect those bytes.
        instruction.tma_bytes = source(operands[-1])
    elif name in ("LD", "ST"):
        # A generic address may be in shared memory.
        instruction.shared = [SharedAccess(unknown, size, adjacent_groups(WARP_SIZE, size), is_load=False)]
    if name in ("LDG", "LDGSTS", "LD"):
        # A last operand that is a false predicate makes the load give zeros. One that is unknown counts as true.
        reads = source(operands[-1]) if _PREDICATE.fullmatch(operands[-1].lstrip("!")) else constant(1, WARP_SIZE)
        instruction.global_bytes = lambda warp: size * (reads(warp) != 0)
