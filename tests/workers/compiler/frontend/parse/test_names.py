"""Names that are not UTF-8, which MLIR accepts and its Python bindings cannot read."""

import io

import pytest

import farm
from tests.support import assert_same, function, numbered, tf_op
from workers.compiler.ir.contexts import front

V = "tensor<4xf32>"
NAMED = {
    "op": tf_op("NAME", arity=1),
    "function": tf_op("Abs", arity=1).replace("@main", '@"NAME"'),
    "attribute": function([V], [V], f'%y0 = stablehlo.reverse %x0, dims = [0] {{"NAME" = 1}} : {V}'),
    "custom call": function([V], [V], f'%y0 = stablehlo.custom_call @"NAME"(%x0) : ({V}) -> {V}'),
}


def bytecode_of(text):
    front.parse(text).write_bytecode(file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize("encode", [str.encode, bytecode_of])
@pytest.mark.parametrize("kind", NAMED)
def test_a_name_that_is_not_utf8_is_a_diagnostic(kind, encode):
    with pytest.raises(farm.CompileError, match=r'\[parse\]: the name "(tf\.)?A\\FF" is not UTF-8 text') as caught:
        farm.compile(encode(NAMED[kind].replace("NAME", r"A\FF")))
    assert type(caught.value) is farm.CompileError


def test_bytecode_may_have_utf8_names_and_any_bytes_in_a_string():
    source = tf_op("Neg", arity=1, attributes=r'device = "\FF"').replace("@main", '@"é"')
    assert_same(farm.compile(bytecode_of(source), "sim")(numbered(4)), -numbered(4))
