"""Respells the floats in Triton's LLVM IR for emulation, whose LLVM is older and reads only the earlier forms.

fadd float %x, -inf                 fadd float %x, 0xFFF0000000000000
fmul half %x, f0x3C01               fmul half %x, 0xH3C01
"""

import re
import struct

# A string is matched only so that nothing inside it is. A literal's type is the last one that came before it.
_TOKEN = re.compile(
    r'"[^"]*"|(?<![\w.%@!$-])(?:(?P<type>half|bfloat|float|double)'
    r"|(?P<literal>f0x[0-9A-Fa-f]+|[-+](?:inf|[qs]?nan)|-?\d\.\d+e[-+]\d+))(?![\w.])(?P<payload>(?<=nan)\(\w+\))?"
)


def with_older_literals(code: str) -> str:
    type_ = "float"

    def respelled(token: re.Match[str]) -> str:
        nonlocal type_
        type_ = token["type"] or type_
        return _spelled(token["literal"], type_) if token["literal"] else token[0]

    return _TOKEN.sub(respelled, code)


def _spelled(literal: str, type_: str) -> str:
    if literal.startswith("f0x"):
        bits = bytes.fromhex(literal[3:])
    else:
        number = float(re.sub("[qs]nan", "nan", literal))
        bits = struct.pack({"half": ">e", "double": ">d"}.get(type_, ">f"), number)
        if type_ == "bfloat":
            # The text is far nearer to one bfloat than to any other, so no tie needs breaking.
            bits = (int.from_bytes(bits) + 0x8000 >> 16).to_bytes(2)
    if type_ == "float":
        bits = struct.pack(">d", *struct.unpack(">f", bits))
    return f"0x{ {'half': 'H', 'bfloat': 'R'}.get(type_, '') }{bits.hex().upper()}"
