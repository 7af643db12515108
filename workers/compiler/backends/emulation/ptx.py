"""Translates parsed PTX to LLVM IR for the simulator.

Each register is a stack slot, which LLVM later promotes, and each instruction is a call of its opcode's function:

    add.s32 %r3, %r1, 4;      %v1 = load i32, ptr %slot1
                              %v2 = call i32 @"add.s32"(i32 %v1, i32 4)
                              store i32 %v2, ptr %slot3

This module handles variables, operands, branches and calls. `ptx_opcodes` supplies the function for each opcode.
"""

import itertools
import re
import struct
from collections import ChainMap, Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from workers.compiler.backends.emulation import values
from workers.compiler.backends.emulation.device import DECLARATIONS, NotModelled
from workers.compiler.backends.emulation.hopper import instructions as hopper
from workers.compiler.backends.emulation.hopper.registers import Operands
from workers.compiler.backends.emulation.ptx_opcodes import ADDRESS, CARRY, opcode_function
from workers.compiler.backends.emulation.ptx_syntax import Function, Instruction, Label, PtxModule, Scope, Variable
from workers.compiler.backends.emulation.ptx_threads import SPECIAL_REGISTERS
from workers.compiler.backends.emulation.values import BOOL, U32, U64, Type, Value, constant, emit, emit_line, unsigned

_ADDRESS = re.compile(r"\[([^]+-]+)\+?(-?\w+)?\]")
_DECIMAL = re.compile(r"-?\d+(\.\d*|(\.\d*)?[eE][-+]?\d+)")
# The carry flag is kept as one more register, under a name that no PTX register can have.
_CARRY_FLAG = "carry flag"


@dataclass(frozen=True)
class _Storage:
    """A PTX variable, and the pointer to the stack slot or the global that holds it."""

    variable: Variable
    pointer: Value


def translate(module: PtxModule) -> str:
    """Return the text of an LLVM module with a function of the same name for each PTX function."""
    translator = _Translator(module)
    functions = [translator.function(each) for each in module.functions.values()]
    opcodes = [opcode_function(each).definition for each in translator.opcodes]
    support = [hopper.support_code()] if translator.uses_hopper else []
    return "\n".join([DECLARATIONS, *translator.globals, *functions, *opcodes, *support])


def _names_in(scope: Scope) -> Iterator[str]:
    """Yield each mention of a register or a variable in the operands of a scope's instructions."""
    for item in scope:
        if isinstance(item, Instruction):
            yield from re.findall(r"[%$\w]+", " ".join(item.operands))
        elif isinstance(item, list):
            yield from _names_in(item)


def _literal(text: str, type_: Type) -> Value:
    """Return a literal's bits. A float is converted to the instruction's type if it is written in another."""
    if text[:2] in ("0f", "0F", "0d", "0D"):
        data = bytes.fromhex(text[2:])
        if len(data) * 8 == type_.bits:
            return constant(unsigned(type_.bits), int(text[2:], 16))
        (number,) = struct.unpack(">f" if len(data) == 4 else ">d", data)
    elif _DECIMAL.fullmatch(text):
        number = float(text)
    else:
        # As in C, a leading zero means octal, which Python spells `0o`.
        digits = re.sub(r"^(-?)0(?=\d)", r"\g<1>0o", text.rstrip("U"))
        try:
            return constant(unsigned(type_.bits), int(digits, 0))
        except ValueError:
            raise NotModelled(f"the PTX operand `{text}`") from None
    packed = struct.pack({16: ">e", 32: ">f", 64: ">d"}[type_.bits], number)
    return constant(unsigned(type_.bits), int.from_bytes(packed))


class _Translator:
    """Translates the functions of one module, and collects the globals and the opcodes that they use."""

    def __init__(self, module: PtxModule) -> None:
        self.globals: list[str] = []
        # This is a set that keeps its order, so that the output does too.
        self.opcodes: dict[str, None] = {}
        self.uses_hopper = hopper.is_needed(module)
        self._hopper: hopper.Hopper | None = None
        self._functions = module.functions
        self._numbers = itertools.count()
        self._storage = ChainMap({each.name: self._global(each) for each in module.variables})
        self._labels: ChainMap[str, str] = ChainMap()
        self._jump_tables: dict[str, list[str]] = {}
        # These are the current function's `alloca` instructions, which must go in its entry block.
        self._slots: list[str] = []
        # This counts how often the current function's operands name each register.
        self._mentions: Counter[str] = Counter()

    def function(self, function: Function) -> str:
        """Return the LLVM definition of a PTX function.

        A kernel takes its arguments by value. Any other function takes the addresses of its caller's results and
        parameters.
        """
        formal = [*function.results, *function.parameters]

        def body(*arguments: Value) -> list[Value]:
            self._storage = self._storage.new_child()
            self._declare(Variable(_CARRY_FLAG, "reg", element_bits=1, count=1, alignment=1))
            for variable, argument in zip(formal, arguments, strict=True):
                if function.is_kernel:
                    word = emit(U64, f"ptrtoint {argument} to i64") if variable.pointee_alignment else argument
                    emit_line(f"store {word}, {self._declare(variable).pointer}, align 1")
                else:
                    self._storage[variable.name] = _Storage(variable, argument)
            operands = Operands(self._read, self._write, self._declare)
            self._hopper = hopper.Hopper(function, operands) if self.uses_hopper else None
            self._scope(function.body)
            self._storage = self._storage.parents
            return []

        self._slots, self._mentions = [], Counter(_names_in(function.body))
        # A `.ptr` parameter becomes a pointer, so that the simulator can tie its accesses to one buffer.
        types = [
            values.pointer(1) if each.pointee_alignment else unsigned(each.bits) if function.is_kernel else ADDRESS
            for each in formal
        ]
        # `define` can write neither a parameter's attributes nor allocas in front of the body, so they are spliced in.
        header, rest = values.define(function.name, types, body, "").split("\n", 1)
        for number, each in enumerate(formal):
            if each.pointee_alignment:
                header = re.sub(rf"%p{number}\b", rf"align {each.pointee_alignment} \g<0>", header)
        return "\n".join([header, *self._slots, rest])

    def _global(self, variable: Variable) -> _Storage:
        name, element = f"@variable{next(self._numbers)}", unsigned(variable.element_bits)
        written = [str(_literal(each, element)) for each in variable.initializer]
        padding = [str(constant(element, 0))] * (variable.count - len(written))
        contents = f"[{', '.join([*written, *padding])}]" if written else "zeroinitializer"
        space = 3 if variable.space == "shared" else 0
        self.globals.append(
            f"{name} = internal addrspace({space}) global [{variable.count} x {element.llvm}] {contents}, "
            f"align {variable.alignment}"
        )
        return _Storage(variable, Value(values.pointer(space), name))

    def _declare(self, variable: Variable) -> _Storage:
        if variable.space in ("reg", "param", "local"):
            name = f"%slot{next(self._numbers)}"
            type_ = f"i{variable.bits}" if variable.count == 1 else f"[{variable.count} x i{variable.element_bits}]"
            self._slots.append(f"{name} = alloca {type_}, align {variable.alignment}")
            self._storage[variable.name] = _Storage(variable, Value(ADDRESS, name))
        else:
            self._storage[variable.name] = self._global(variable)
        return self._storage[variable.name]

    def _new_label(self) -> str:
        return f"block{next(self._numbers)}"

    def _scope(self, scope: Scope) -> None:
        self._storage = self._storage.new_child()
        self._labels = self._labels.new_child(
            {each.name: self._new_label() for each in scope if isinstance(each, Label)}
        )
        # A jump table is a label with a `.branchtargets` after it, and may come later than the `brx.idx` that uses it.
        for label, item in itertools.pairwise(scope):
            if isinstance(label, Label) and isinstance(item, Instruction) and item.opcode == ".branchtargets":
                self._jump_tables[label.name] = item.operands
        for item in scope:
            if isinstance(item, Instruction):
                self._guarded(item)
            elif isinstance(item, Variable):
                self._declare(item)
            elif isinstance(item, Label):
                emit_line(f"br label %{self._labels[item.name]}\n{self._labels[item.name]}:")
            else:
                self._scope(item)
        self._storage, self._labels = self._storage.parents, self._labels.parents

    def _guarded(self, instruction: Instruction) -> None:
        """Translate an instruction, inside a branch if it has a predicate."""
        if not instruction.guard:
            self._instruction(instruction)
            return
        condition, taken, after = self._read(instruction.guard, BOOL), self._new_label(), self._new_label()
        emit_line(f"br {condition}, label %{taken}, label %{after}\n{taken}:")
        self._instruction(instruction)
        emit_line(f"br label %{after}\n{after}:")

    def _instruction(self, instruction: Instruction) -> None:
        if self._hopper and self._hopper.translate(instruction):
            return
        operands = instruction.operands
        match instruction.opcode.removesuffix(".uni"):
            case "bra":
                self._terminate(f"br label %{self._labels[operands[0]]}")
            case "ret":
                self._terminate("ret void")
            case "brx.idx":
                targets = [self._labels[each] for each in self._jump_tables[operands[1]]]
                cases = " ".join(f"i32 {number}, label %{target}" for number, target in enumerate(targets))
                self._terminate(f"switch {self._read(operands[0], U32)}, label %{targets[0]} [{cases}]")
            case "call":
                self._call(operands)
            case ".branchtargets":
                pass
            case _:
                self._compute(instruction)

    def _terminate(self, terminator: str) -> None:
        """End the basic block, and start another for any instructions that follow."""
        emit_line(f"{terminator}\n{self._new_label()}:")

    def _call(self, operands: Sequence[str]) -> None:
        """Translate `call (results), callee, (arguments)`, in which either list may be missing."""
        callee = next(each for each in operands if not each.startswith("("))
        if callee not in self._functions:
            raise NotModelled(f"a call of `{callee}`, which the PTX does not define")
        names = [name for each in operands if each.startswith("(") for name in each[1:-1].split(",") if name]
        values.call_void(callee, *(self._storage[name].pointer for name in names))

    def _compute(self, instruction: Instruction) -> None:
        """Translate an instruction that is not control flow into a call of its opcode's function."""
        name, sources = self._refined_opcode(instruction), list(instruction.operands)
        opcode = opcode_function(name)
        self.opcodes[name] = None
        # The first operand is the destination. Two destinations are written `%p|%q`.
        targets = sources.pop(0).split("|") if opcode.results else []
        targets += [_CARRY_FLAG for each in opcode.results if each is CARRY]
        sources += [_CARRY_FLAG for each in opcode.operands if each is CARRY]
        if len(sources) != len(opcode.operands):
            raise NotModelled(f"the PTX instruction `{name}` with {len(instruction.operands)} operands")
        arguments = list(map(self._read, sources, opcode.operands))
        if not opcode.results:
            values.call_void(name, *arguments)
            return
        # Results are integers. A signed one stays signed, so that `_write` extends its sign into a wider register.
        types = [each.resized(each.bits) for each in opcode.results]
        returned = values.call(name, Type("unsigned", 0, values.returned_type(types)), *arguments)
        # The second destination of `setp` and `shfl` is optional, so there may be more results than targets.
        for number, (target, type_) in enumerate(zip(targets, types, strict=False)):
            is_alone = len(types) == 1
            result = Value(type_, returned.name) if is_alone else emit(type_, f"extractvalue {returned}, {number}")
            self._write(target, result)

    def _refined_opcode(self, instruction: Instruction) -> str:
        """Return the opcode, with a suffix of our own where the operands decide which row of the table applies."""
        name, operands = instruction.opcode, instruction.operands
        if name.startswith(("ld.global", "ld.shared")) and operands[0][0] == "{":
            # A register that only this load mentions is never read. See `ptx_threads.load_used`.
            registers = operands[0][1:-1].split(",")
            used = "".join("1" if self._mentions[each] > 1 and each != "_" else "0" for each in registers)
            return f"{name}.only{used}" if "0" in used else name
        if name.startswith(("min.", "max.")) and len(operands) == 4:
            return f"{name}.of3"
        if name.startswith(("cp.async.ca", "cp.async.cg")) and len(operands) == 4:
            last = self._storage.get(operands[3].lstrip("!"))
            return f"{name}.unless" if last and last.variable.bits == 1 else f"{name}.partly"
        return name

    def _read(self, operand: str, type_: Type) -> Value:
        """Return an operand's bits. A register that is wider than the type gives its low bits.

        The name of any other variable gives its address, and an operand in square brackets gives a pointer.
        """
        if storage := self._storage.get(operand):
            if storage.variable.space != "reg":
                return emit(U64, f"ptrtoint {storage.pointer} to i64").to(unsigned(type_.bits))
            register = unsigned(storage.variable.bits)
            return emit(register, f"load {register.llvm}, {storage.pointer}").to(unsigned(type_.bits))
        if operand[0] == "[":
            return self._address(operand)
        if operand[0] == "{":
            parts = operand[1:-1].split(",")
            return values.concatenate([self._read(each, unsigned(type_.bits // len(parts))) for each in parts])
        if operand[0] == "!":
            return ~self._read(operand[1:], type_)
        if operand in SPECIAL_REGISTERS:
            return SPECIAL_REGISTERS[operand]().to(unsigned(type_.bits))
        return _literal(operand, type_)

    def _address(self, operand: str) -> Value:
        """Return the pointer that an operand such as `[%rd1+16]` stands for."""
        if not (match := _ADDRESS.fullmatch(operand)):
            raise NotModelled(f"the PTX address `{operand}`")
        storage = self._storage.get(match[1])
        if storage and storage.variable.space != "reg":
            base = storage.pointer.to(ADDRESS)
        else:
            base = emit(ADDRESS, f"inttoptr {self._read(match[1], U64)} to ptr")
        return emit(ADDRESS, f"getelementptr i8, {base}, {_literal(match[2], U64)}") if match[2] else base

    def _write(self, target: str, value: Value) -> None:
        """Store a value in a register, extended if the register is wider, or split it among a `{list}` of them."""
        if target[0] == "{":
            parts = target[1:-1].split(",")
            for register, piece in zip(parts, value.split(len(parts)), strict=True):
                self._write(register, piece)
        elif target != "_":
            storage = self._storage[target]
            emit_line(f"store {value.to(unsigned(storage.variable.bits))}, {storage.pointer}")
