"""Refuses a source in which the name of an op, a symbol, an attribute or a custom call is not UTF-8.

MLIR lets a name hold any bytes, as in `"tf.A\\FF"(%x)`. Its Python bindings abort the process when they are asked for
such an op's name, so the names are checked in printed text, where those bytes are escapes.
"""

import re

from workers.compiler.ir.core import Op
from workers.compiler.ir.diagnostics import Diagnostic, position_in_source

# This matches a comment or a string. A string is a name if the group `before` matches too, as for a symbol or a call's
# target, or the group `after`, which is the `=` behind an attribute's name or the operand list behind an op's.
_STRING_OR_COMMENT = (
    r'//.*|(?P<before>@|\b(?:sym_name|call_target_name)\s*=\s*)?"(?P<name>(?:[^"\\\n]++|\\.)*+)"?'
    r"(?P<after>\s*(?:=|\(\s*[%)]))?"
)
_NON_ASCII_ESCAPE = r"\\[89a-fA-F][0-9a-fA-F]"


def check_names_in_text(text: str) -> None:
    if token := _first_bad_name(text):
        quote = token.start("name") - 1
        line, column = text.count("\n", 0, quote) + 1, quote - text.rfind("\n", 0, quote)
        at = position_in_source(line, column)
        raise Diagnostic(f'the name "{token["name"]}" is not UTF-8 text', "Correct its escapes.", at)


def check_names_in_module(module: Op) -> None:
    """Check a module that was read from bytecode, by printing it without the contents of its constants."""
    printed = module.get_asm(binary=True, print_generic_op_form=True, large_elements_limit=0, use_local_scope=True)
    if token := _first_bad_name(printed.decode(errors="replace")):
        raise Diagnostic(f'the name "{token["name"]}" is not UTF-8 text', "The file may be damaged: write it again.")


def _first_bad_name(text: str) -> re.Match[str] | None:
    if not re.search(_NON_ASCII_ESCAPE, text):
        return None
    for token in re.finditer(_STRING_OR_COMMENT, text):
        if token["name"] and (token["before"] or token["after"]):
            try:
                re.sub(rb"\\(?:([0-9a-fA-F]{2})|.)", _unescaped, token["name"].encode()).decode()
            except UnicodeDecodeError:
                return token
    return None


def _unescaped(escape: re.Match[bytes]) -> bytes:
    """The byte that a hexadecimal escape stands for. Every other escape is ASCII, so any ASCII byte will do."""
    return bytes.fromhex(escape[1].decode()) if escape[1] else b"?"
