"""Decodes LLVM's assembly for gfx942 into functions that `warps` can run."""

import math
import re
import struct
from collections.abc import Sequence

import numpy as np

from benchmarks.yardstick.amdgcn_arithmetic import WAVE_SIZE, lane_mask, model, model_of_parts, source, words_of
from benchmarks.yardstick.banks import AMD_READ_128_GROUPS, adjacent_groups
from benchmarks.yardstick.warps import (
    WORD,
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
    selected,
    unknown,
)

# The kernel's arguments are given this address.
_ARGUMENTS = 0x10000
_NO_RESULT = re.compile(r"s_(nop|waitcnt|barrier|setprio|sleep|setreg|sendmsg)|ds_write|\w+_store|buffer_(inv|wb)")
_TWO_RESULTS = re.compile(r"v_(\w+_co_u32|mad_[iu]64_[iu]32|div_scale)")
_KEEPS_SCC = re.compile(r"s_(mov|cselect|mul|sext|load|buffer_load|pack|bitset|brev|bfm|getpc)")
_UPDATES_IN_PLACE = ("s_addk_i32", "s_mulk_i32", "s_bitset0_b32", "s_bitset1_b32")
_EXEC = lane_mask("exec")


def decode_assembly(assembly: str) -> dict[str, Function]:
    notes = re.split(r"^  - (?=\.)", assembly.partition("amdhsa.kernels:")[2], flags=re.MULTILINE)[1:]
    named = {re.findall(r"^    \.name:\s+(\S+)", note, re.MULTILINE)[0]: note for note in notes}
    return {name: _function(assembly.partition(f"\n{name}:")[2], note) for name, note in named.items()}


def _function(assembly: str, note: str) -> Function:
    code, _, descriptor = assembly.partition(".end_amdhsa_kernel")[0].partition(".amdhsa_kernel")
    instructions: list[Instruction] = []
    labels = {}
    for line in code.splitlines():
        line = line.partition(";")[0].strip()
        if line.endswith(":"):
            labels[line[:-1]] = len(instructions)
        elif line and not line.startswith("."):
            instructions.append(decode(line))
    settings = {name: int(value) for name, value in re.findall(r"\.amdhsa_(\w+) (\d+)", descriptor)}
    figures = {name: int(value) for name, value in re.findall(r"\.(\w+):\s+(\d+)$", note, re.MULTILINE)}
    described = re.findall(r"\.offset:\s+(\d+).*?\.size:\s+(\d+).*?\.value_kind:\s+(\w+)", note, re.DOTALL)
    parameters = [Parameter(int(at), int(size)) for at, size, kind in described if not kind.startswith("hidden")]
    hidden = {kind: int(at) for at, _, kind in described}

    def start(warp: Warp, launch: Launch, block: Sequence[int], threads: Lanes) -> None:
        for parameter, argument in zip(parameters, launch.arguments, strict=False):
            warp.store_bytes("c", _ARGUMENTS + parameter.offset, parameter.bytes_of(argument))
        if "hidden_block_count_x" in hidden:
            sizes = struct.pack("<3I6H", *launch.grid, launch.threads, 1, 1, 0, 0, 0)
            warp.store_bytes("c", _ARGUMENTS + hidden["hidden_block_count_x"], sizes)
        # The scalar registers start with the pointers that the descriptor asks for, and then the block's position.
        first = 2 * (settings["user_sgpr_dispatch_ptr"] + settings["user_sgpr_queue_ptr"])
        warp[f"s{first}"], warp[f"s{first + 1}"] = _ARGUMENTS, 0
        wanted = [at for axis, at in zip("xyz", block, strict=True) if settings[f"system_sgpr_workgroup_id_{axis}"]]
        for number, position in enumerate(wanted, settings["user_sgpr_count"]):
            warp[f"s{number}"] = position
        warp["v0"], warp["exec_lo"], warp["exec_hi"] = threads, WORD, WORD

    spills = max(4 * (figures["vgpr_spill_count"] + figures["sgpr_spill_count"]), figures["private_segment_fixed_size"])
    shared = figures["group_segment_fixed_size"]
    return Function(instructions, labels, WAVE_SIZE, parameters, start, figures["vgpr_count"], spills, shared)


def decode(text: str) -> Instruction:
    name, _, rest = text.partition(" ")
    name = re.sub(r"_e(32|64)$", "", name)
    *operands, last = rest.strip().split(", ")
    last, *flags = last.split() or [""]
    operands.append(last)
    offsets = {key: int(value, 0) for key, value in re.findall(r"(offset[01]?):(-?\w+)", rest) if value != "swizzle"}
    if name in ("s_setpc_b64", "s_swappc_b64"):
        raise NotImplementedError(f"the indirect branch `{text}` cannot be followed")
    if name == "s_endpgm":
        return Instruction(text, flow=Flow.EXIT)
    if name.startswith(("s_branch", "s_cbranch")):
        return Instruction(text, _branch_condition(name), flow=Flow.BRANCH, target=last)
    ignores_exec = name.startswith(("s_", "v_cmp", "v_read", "v_writelane"))
    instruction = Instruction(text, None if ignores_exec else _enabled_lanes, _effect(name, operands, flags, offsets))
    if match := re.match(r"v_mfma_[a-z]\d+_(\d+)x(\d+)x(\d+)(?:_(\d+)b_)?", name):
        instruction.flops = 2 * math.prod(int(size or 1) for size in match.groups())
    elif name.startswith(("ds_read", "ds_write")):
        instruction.shared = _shared_accesses(name, operands, offsets)
    elif re.match(r"(global|buffer|flat)_load", name):
        instruction.global_bytes = constant(_loaded_bytes(name), WAVE_SIZE)
    if name.startswith("flat_"):
        # A flat address may be in shared memory.
        instruction.shared = [SharedAccess(unknown, 4, adjacent_groups(WAVE_SIZE, 4), is_load=False)]
    return instruction


def _enabled_lanes(warp: Warp) -> Lanes | None:
    """Return None if all lanes are enabled, which is the quick case for `warps`."""
    return None if warp["exec_lo"][0] == warp["exec_hi"][0] == WORD else _EXEC(warp)


def _branch_condition(name: str) -> Reader | None:
    if not (match := re.fullmatch(r"s_cbranch_(scc|vcc|exec)(\w+)", name)):
        return None
    words = words_of(match[1]) or ["scc"]
    return computed(lambda *values: (sum(values) == 0) == (match[2] in ("0", "z")), *map(register, words))


def _loaded_bytes(name: str) -> int:
    if match := re.search(r"dword(?:x(\d))?", name):
        return 4 * int(match[1] or 1)
    return 2 if "short" in name else 1


def _shared_accesses(name: str, operands: Sequence[str], offsets: dict[str, int]) -> list[SharedAccess]:
    """Return an instruction's accesses. A `read2` or a `write2` has two, whose offsets count elements."""
    match = re.match(r"ds_(read|write)(2?)(st64)?_[biu](\d+)", name)
    assert match, name
    is_load, size = match[1] == "read", int(match[4]) // 8
    groups = AMD_READ_128_GROUPS if is_load and size > 8 else adjacent_groups(WAVE_SIZE, 16 if size > 8 else size)
    # The lanes that a read of 96 bits serves together are not published with the others.
    base = unknown if size == 12 else source(operands[is_load])
    unit = size * (64 if match[3] else 1)
    added = [unit * offsets.get(f"offset{at}", 0) for at in (0, 1)] if match[2] else [offsets.get("offset", 0)]
    return [SharedAccess(computed(lambda x, at=at: x + at, base), size, groups, is_load) for at in added]


def _effect(name: str, operands: list[str], flags: Sequence[str], offsets: dict[str, int]) -> Effect | None:
    written: dict[str, Reader]
    if re.match(r"scratch_(load|store)_dword", name) and operands.count("off") == 2:
        # A spilled register is followed through the stack, so that an address stays known.
        names = words_of(operands["store" in name])
        slots = [f"~stack{offsets.get('offset', 0) + 4 * word}" for word in range(len(names))]
        to, origin = (slots, names) if "store" in name else (names, slots)
        written = dict(zip(to, map(register, origin), strict=True))
    elif _NO_RESULT.match(name) or "lds" in (*flags, *name.split("_")):
        return None
    elif name.startswith("s_load"):
        parts = [source(operands[1]), source(operands[2]), constant(offsets.get("offset", 0), WAVE_SIZE)]
        address = computed(lambda *terms: sum(terms), *parts)
        written = {each: _constant_word(address, word) for word, each in enumerate(words_of(operands[0]))}
    elif match := re.fullmatch(r"s_(\w+)_saveexec_b64", name):
        names = [*words_of(operands[0]), *words_of("exec"), "scc"]
        values = [source("exec"), source("exec", 1), *model(f"s_{match[1]}_b64", [operands[1], "exec"])]
        written = dict(zip(names, [*values, unknown, unknown, unknown], strict=False))
    elif name == "v_writelane_b32":
        is_chosen = computed(lambda lane: lane == np.arange(WAVE_SIZE), source(operands[2]))
        written = {operands[0]: selected(is_chosen, source(operands[1]), source(operands[0]))}
    else:
        written = _results(name, operands, flags)
    return assign(written, lambda each: each[0] not in "va~" or each.startswith("vcc"))


def _results(name: str, operands: list[str], flags: Sequence[str]) -> dict[str, Reader]:
    count = 0 if name.startswith(("s_cmp", "s_bitcmp")) else 2 if _TWO_RESULTS.match(name) else 1
    names = [word for operand in operands[:count] for word in words_of(operand)]
    if name.startswith("s_") and not _KEEPS_SCC.match(name):
        names.append("scc")
    elif name.startswith("v_cmpx"):
        names += words_of("exec")
    elif name.startswith("v_swap"):
        names.append(operands[1])
    sources = operands if name in _UPDATES_IN_PLACE else operands[count:]
    values = model_of_parts(name, sources, flags) if flags else model(name, sources)
    written = {each: values[at] if at < len(values) else unknown for at, each in enumerate(names)}
    if name == "s_or_b64" and operands[:2] == ["exec", "exec"]:
        # This ends a conditional region. If all lanes entered it, all leave, even if the condition was unknown.
        for word, each in enumerate(words_of("exec")):
            saved = source(operands[2], word)
            written[each] = selected(lambda warp, saved=saved: (saved(warp) == WORD).astype(int), saved, written[each])
    return written


def _constant_word(address: Reader, word: int) -> Reader:
    return lambda warp: warp[f"c{address(warp)[0] + 4 * word}"] if address(warp)[0] >= 0 else warp.unknown
