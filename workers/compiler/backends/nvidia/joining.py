"""Joins the PTX of a model's kernels into one module, since a driver can load PTX but has no objects of it to link."""

import re
from collections.abc import Sequence

# This matches the module's header, which ends with its address size.
_HEADER = re.compile(r".*?^\.address_size \d+\n", re.DOTALL | re.MULTILINE)
# This matches the name in a declaration at a module's top level, other than a kernel's or an external function's.
_OWN_SYMBOL = re.compile(
    r"^(?:\.func|(?:\.extern )?\.(?:global|const|shared))(?:\s*\([^)]*\)|\s+\.\w+|\s+\d+)*\s+([\w$]+)", re.MULTILINE
)


def joined_ptx(modules: Sequence[str]) -> str:
    """Put the modules after one header. Each may have a copy of a library's table, so their symbols are numbered."""
    headers, parts = [], []
    for number, text in enumerate(modules):
        header = _HEADER.match(text)
        assert header
        if names := set(_OWN_SYMBOL.findall(text)):
            symbol = re.compile(rf"(?<![\w$.%])(?:{'|'.join(map(re.escape, sorted(names)))})(?![\w$])")
            text = symbol.sub(rf"\g<0>_of_{number}", text)
        headers.append(header[0])
        parts.append(text[header.end() :])
    # The headers differ only in their versions, and the latest of those serves all.
    return "".join([*sorted(headers)[-1:], *parts])
