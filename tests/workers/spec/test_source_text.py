import ast
import io
import tokenize

import pytest

from tests.support import ROOT
from workers.spec.source_text import llvm_code, python_code

CODE = 'def f(x):\n    return x + "a"\n'


@pytest.mark.parametrize(
    "reworded",
    [
        f'"""A module."""\n\n{CODE}',
        f'# It\'s "odd.\nr"""A \\ module."""\n{CODE}\n\n# The end',
        'def f(x):  # Why.\n    """It\'s a "function".\n\n    # Of x.\n    """\n\n    return x + "a"  # Why.\n',
        'def f(x):\n  # Why.\n   \n    """A function."""\n    return x + "a"',
    ],
)
def test_pythons_comments_docstrings_and_blank_lines_do_not_count(reworded):
    assert python_code(reworded) == python_code(CODE)


@pytest.mark.parametrize(
    "code",
    [
        'x = "#@"',
        "x = '\\'#@'",
        'x = "\\\\" + "#@"',
        'x = """\n# @\n"""',
        'x = (\n    """@"""\n)',
        'x = {\n    f(1):\n    """@"""\n}',
        'def f():\n    """@""".join(x)',
        'def f():\n    f"""{@}"""',
        'f"""{@}"""\n',
        'x = "a\\\n#@"',
        "x = '''\n#@'''",
        '"""a\\""" # """ + @',
        'def f():\n    """a""" + """@"""',
        'def f(): return """@"""\n',
        '"""A module."""\nx = "@',
    ],
)
def test_pythons_strings_count(code):
    assert python_code(code.replace("@", "a")) != python_code(code.replace("@", "b"))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("if x:\n    y\nz", "if x:\n    y\n    z"),
        ('x = """a\n\nb"""', 'x = """a\nb"""'),
        ('x = """a \n"""', 'x = """a\n"""'),
    ],
)
def test_white_space_counts_where_it_has_a_meaning(one, other):
    assert python_code(one) != python_code(other)


def test_llvms_comments_do_not_count_and_its_strings_do():
    code = '@a = constant [3 x i8] c"x;y"\n@b = global i8 0\n'
    assert llvm_code('; It is "odd.\n\n' + code.replace("\n", "  ; Why.\n")) == llvm_code(code)
    assert llvm_code(code.replace(";y", ";z")) != llvm_code(code)
    assert llvm_code(code.replace("i8 0", "i8 1")) != llvm_code(code)


def tokens(text):
    layout = (tokenize.COMMENT, tokenize.NL, tokenize.NEWLINE, tokenize.INDENT, tokenize.DEDENT)
    return [each for each in tokenize.generate_tokens(io.StringIO(text).readline) if each.type not in layout]


def test_our_own_files_lose_exactly_what_python_takes_for_comments_and_docstrings():
    folders = ("compiler", "spec", "linking", "partitioning")
    for path in (path for folder in folders for path in (ROOT / "workers" / folder).rglob("*.py")):
        text = path.read_text()
        owners = (ast.Module, ast.ClassDef, ast.FunctionDef)
        documented = [
            each for each in ast.walk(ast.parse(text)) if isinstance(each, owners) and ast.get_docstring(each)
        ]
        docstrings = {(each.body[0].lineno, each.body[0].col_offset) for each in documented}
        expected = [(each.string, each.start[1]) for each in tokens(text) if each.start not in docstrings]
        assert [(each.string, each.start[1]) for each in tokens(python_code(text))] == expected, path
