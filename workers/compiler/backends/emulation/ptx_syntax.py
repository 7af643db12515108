"""Parses PTX text into a `PtxModule`: variables, and functions whose bodies are trees of `{ }` scopes.

An instruction's opcode and operands stay as text. `ptx` and `ptx_opcodes` give them their meaning. A function
that is only declared is left out. The text is assumed to be valid PTX, and is not checked.
"""

import re
from dataclasses import dataclass, field
from typing import TypeAlias

from workers.compiler.backends.emulation.device import NotModelled

# This matches comments, debug information and hints, none of which changes what the code does.
_IGNORED = re.compile(
    r'//[^\n]*|/\*.*?\*/|\.section\s[^{]*\{[^}]*\}|\.pragma\s+"[^;]*;|\.(?:version|target|address_size|file|loc)\s[^\n]*',
    re.DOTALL,
)
_NAME = r"[%$\w]+"
# This matches the next brace, label, function header or statement.
_ITEM = re.compile(
    rf"""\s*(?:
        (?P<brace>[{{}}])
      | (?P<label>{_NAME})\s*:(?!:)
      | (?:\.(?:visible|weak|extern)\s+)* \.(?P<kind>entry|func)\s* (?:\((?P<results>[^)]*)\))? \s*(?P<name>{_NAME})\s*
        (?:\((?P<parameters>[^)]*)\))? [^;{{]* (?P<opens>[;{{])
      | (?P<statement>[^;]*);
    )""",
    re.VERBOSE,
)
# The groups are the directives, such as `.shared .align 16 .b8`, the declarators, and the initializer.
_DECLARATION = re.compile(r"((?:\.\w+\s*(?:\d+\s+)?)+)([^=]*)(?:=\s*\{?([^}]*)\}?)?", re.DOTALL)
# The groups are the name, the count in `%r<4>`, which declares %r0 to %r3, and the length in `tile[64]` or `tile[]`.
_DECLARATOR = re.compile(rf"({_NAME})\s*(?:<(\d+)>|\[(\d*)\])?")
# The groups are the guard, the opcode and the operands.
_INSTRUCTION = re.compile(rf"(?:@(!?{_NAME})\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|\[[^]]*\]|[^,]+")
_SPACES = ("reg", "param", "local", "shared", "global", "const")


@dataclass(frozen=True)
class Variable:
    """A register, a parameter, or an array in one of the state spaces."""

    name: str
    space: str
    element_bits: int
    count: int
    alignment: int
    # A parameter that is declared `.ptr` promises this alignment of what it points to. For any other variable it is 0.
    pointee_alignment: int = 0
    initializer: tuple[str, ...] = ()

    @property
    def bits(self) -> int:
        return self.element_bits * self.count


@dataclass(frozen=True)
class Instruction:
    """A statement such as `@!%p1 add.s32 %r3, %r1, 4`."""

    # The instruction runs only if this predicate register is true, or false where a `!` precedes its name.
    guard: str | None
    opcode: str
    operands: list[str]


@dataclass(frozen=True)
class Label:
    name: str


Scope: TypeAlias = "list[Variable | Instruction | Label | Scope]"


@dataclass(frozen=True)
class Function:
    name: str
    is_kernel: bool
    results: list[Variable]
    parameters: list[Variable]
    body: Scope = field(default_factory=list)


@dataclass(frozen=True)
class PtxModule:
    variables: list[Variable]
    functions: dict[str, Function]


def parse_ptx(text: str) -> PtxModule:
    top: Scope = []
    scopes, functions = [top], {}
    for item in _ITEM.finditer(_IGNORED.sub("", text)):
        if statement := item["statement"]:
            is_declaration = statement.startswith(".") and not statement.startswith(".branchtargets")
            scopes[-1] += _variables(statement) if is_declaration else [_instruction(statement)]
        elif item["label"]:
            scopes[-1].append(Label(item["label"]))
        elif item["brace"] == "{":
            inner: Scope = []
            scopes[-1].append(inner)
            scopes.append(inner)
        elif item["brace"]:
            scopes.pop()
        elif item["opens"] == "{":
            results, parameters = (_parameters(item[part] or "") for part in ("results", "parameters"))
            functions[item["name"]] = function = Function(item["name"], item["kind"] == "entry", results, parameters)
            scopes.append(function.body)
    return PtxModule([each for each in top if isinstance(each, Variable)], functions)


def _instruction(statement: str) -> Instruction:
    match = _INSTRUCTION.match(statement)
    if not match:
        raise NotModelled(f"the PTX statement `{statement[:80]}`")
    return Instruction(match[1], match[2], _OPERAND.findall("".join(match[3].split())))


def _parameters(text: str) -> list[Variable]:
    return [variable for each in text.split(",") if each.strip() for variable in _variables(each.strip())]


def _variables(statement: str) -> list[Variable]:
    """Parse a declaration such as `.reg .b32 %r<4>` or `.shared .align 16 .b8 tile[4096]`."""
    match = _DECLARATION.match(statement)
    words = re.findall(r"\w+", match[1]) if match else []
    space = next((word for word in words if word in _SPACES), None)
    type_ = next(filter(None, (re.fullmatch(r"pred|(?:[bsuf]|bf)(\d+)(x2)?", word) for word in words)), None)
    if not (match and space and type_) or {"v2", "v4"} & set(words):
        raise NotModelled(f"the PTX declaration `{statement[:80]}`")
    # A predicate has one bit, and a type such as `f16x2` is a pair.
    bits = int(type_[1] or 1) * (2 if type_[2] else 1)
    stated = int(words[words.index("align") + 1]) if "align" in words else 0
    natural = max(bits // 8, 1)
    # After `.ptr`, the stated alignment is that of what the parameter points to.
    alignment, pointee_alignment = (natural, stated or 1) if "ptr" in words else (stated or natural, 0)
    initializer = tuple(each.strip() for each in match[3].split(",")) if match[3] else ()
    variables = []
    for declarator in _DECLARATOR.finditer(match[2]):
        stem, register_count, length = declarator.groups()
        names = [f"{stem}{number}" for number in range(int(register_count))] if register_count else [stem]
        # With neither a length nor an initializer, an array is empty, which is how dynamic shared memory is declared.
        count = 1 if length is None else int(length or len(initializer))
        variables += [Variable(name, space, bits, count, alignment, pointee_alignment, initializer) for name in names]
    return variables
