"""Large constants leave a source on the client, and the key is as if the parser had taken them out."""

import contextlib
import io
import tracemalloc

import numpy as np
import pytest
from jax.extend.mlir import ir
from jax.interpreters.mlir import make_ir_context

import farm
from farm.weights import tensors
from farm.weights.bytecode_constants import extract_from_bytecode
from farm.weights.sources import source_from_file, with_weights
from farm.weights.tensors import memory_reader
from farm.weights.text_constants import extract_from_text
from tests.support import assert_same, function
from workers.compiler.ir.elements import ELEMENTS
from workers.pools.local import LocalPool
from workers.spec.messages import Limits, SourceRequest

T = "tensor<1024xf32>"


def digits(size, seed=0):
    return np.random.default_rng(seed).bytes(size).hex()


def of_each_type():
    for seed, (name, element) in enumerate(ELEMENTS.items()):
        data = "0001" * 2048 if name == "i1" else digits(4096 * element.bytes, seed)
        op = "arith" if name == "index" else "stablehlo"
        yield f'%t{seed} = {op}.constant dense<"0x{data}"> : tensor<2x2048x{name}>'


TAKEN = [
    *of_each_type(),
    f'%a = "stablehlo.constant"() <{{value = dense<"0x{digits(4096)}"> : {T}}}> : () -> {T}',
    f'%b = "tf.Const"() {{device = "", value = dense<"0x{digits(4096, 1)}"> : {T}}} : () -> {T}',
    f'%c = stablehlo.constant {{note = "}}"}}\n dense<\n"0x{digits(4096, 2)}"> : {T}',
    f"%d = stablehlo.constant dense_resource<shared> : {T}",
    "%e = arith.constant dense_resource<shared> : tensor<32x32xi32>",
    f'%f = stablehlo.constant dense_resource<"equal elements"> : {T}',
]
KEPT = [
    f'%splat = stablehlo.constant dense<"0x{"0000803F" * 1024}"> : {T}',
    f'%small = stablehlo.constant dense<"0x{digits(4092)}"> : tensor<1023xf32>',
    f'// %comment = stablehlo.constant dense<"0x{digits(4096)}"> : {T}, and a lone "0x',
    f'"some.op"() {{table = dense<"0x{digits(4096)}"> : {T}, other = dense_resource<pinned> : {T}}} : () -> ()',
    f"%pinned = stablehlo.constant dense_resource<pinned> : {T}",
    f'%unranked = "tf.Const"() {{value = dense<"0x{digits(4096)}"> : {T}}} : () -> tensor<*xf32>',
    "%n = arith.constant 1 : index",
    "gpu.launch blocks(%b0, %b1, %b2) in (%g0 = %n, %g1 = %n, %g2 = %n)",
    "    threads(%i0, %i1, %i2) in (%s0 = %n, %s1 = %n, %s2 = %n) {",
    f'  %inner = arith.constant dense<"0x{digits(4096)}"> : {T}',
    "  gpu.terminator }",
    f'%y0 = stablehlo.constant dense<"0x{digits(4096, 3)}"> : {T}',
]
RESOURCES = {"shared": digits(4096, 4), '"equal elements"': "00" * 4096, "pinned": digits(4096, 5)}
DEFINITIONS = ",\n".join(f'{name}: "0x04000000{data}"' for name, data in RESOURCES.items())
TEXT = f"{function([], [T], *TAKEN, *KEPT)}\n{{-# dialect_resources: {{builtin: {{{DEFINITIONS}}}}} #-}}".encode()


@pytest.fixture(scope="module")
def keyed():
    """A function that returns what a source's key is made of."""

    def parts(source):
        (outcome,) = pool.run(SourceRequest(source=source)).outcomes
        assert not outcome.failure, outcome.failure
        return outcome.ir_digest, outcome.weights

    with contextlib.closing(LocalPool(1, Limits())) as pool:
        yield parts


def bytecode_of(text):
    with make_ir_context() as context:
        context.allow_unregistered_dialects = True
        ir.Module.parse(text).operation.write_bytecode(written := io.BytesIO())
    return written.getvalue()


def extracted(extract, data):
    return with_weights(*extract(memory_reader(data), len(data), "model"), "model", None)


def test_the_key_does_not_depend_on_who_takes_the_constants_out(keyed, monkeypatch):
    wanted, bytecode = keyed(TEXT), bytecode_of(TEXT)
    from_text, from_bytecode = extracted(extract_from_text, TEXT), extracted(extract_from_bytecode, bytecode)
    assert keyed(from_text.contents) == keyed(bytecode) == keyed(from_bytecode.contents) == wanted
    assert len(from_text.table) >= len(TAKEN) - 1 and len(from_bytecode.table) > len(TAKEN)
    assert from_text.code.count(b"\n") == TEXT.count(b"\n")
    # Small pieces end at every kind of place, such as inside the opening of a string.
    for size in (32, 8192):
        monkeypatch.setattr(tensors, "PIECE_BYTES", size)
        for padding in (b"", b" ", b"  "):
            again = extracted(extract_from_text, padding + TEXT)
            assert (again.code, again.table) == (padding + from_text.code, from_text.table)


@pytest.mark.parametrize("count", [1024, 2**15])
def test_bytecode_takes_only_the_tensors_that_it_lacks_from_a_file(tmp_path, count):
    type_, held = f"tensor<{count}xf32>", digits(4 * count)
    lines = [f"%y{at} = arith.constant dense_resource<{name}> : {type_}" for at, name in enumerate(["lacks", "holds"])]
    # An alignment of 64 is more than Python's allocator gives.
    text = function([], [type_] * 2, *lines) + '{-# dialect_resources: {builtin: {holds: "0x40000000' + held + '"}} #-}'
    (path := tmp_path / "model.mlirbc").write_bytes(bytecode_of(text))
    ones = np.ones(count, np.float32)
    np.savez(tmp_path / "model.npz", lacks=ones, holds=ones * 2, main=ones * 3)
    assert [name for name, row in source_from_file(path).table.items() if row.digest] == ["lacks"]
    assert [each.tobytes().hex() for each in farm.compile(path)()] == [ones.tobytes().hex(), held]


def test_the_limit_is_on_code_and_text_of_any_size_streams(tmp_path):
    values, path = np.arange(2**23 + 1, dtype=np.int32), tmp_path / "model.mlir"
    type_ = f"tensor<{len(values)}xi32>"
    constant = f'%y0 = stablehlo.constant dense<"0x{values.tobytes().hex()}"> : {type_}'
    path.write_text(function([], [type_], constant))
    tracemalloc.start()
    source = source_from_file(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(source.contents) < 1000 and peak < 16 * 2**20
    assert_same(farm.compile(path)(), values)
    with path.open("r+b") as file:
        file.truncate(2**26 + 1)
    with pytest.raises(farm.UsageError, match="is cut short, inside a constant"):
        source_from_file(path)
    path.write_bytes(b"ML\xefR" + bytes(2**26))
    with pytest.raises(farm.UsageError, match=r"limit of 64 MiB .* the MLIR bytecode cannot be read"):
        source_from_file(path)


def test_errors_keep_their_lines():
    type_ = "tensor<262144xf32>"
    constant = f'%y0 = stablehlo.constant dense<"0x{digits(2**20)}"> : {type_}'
    with pytest.raises(farm.CompileError, match=r"(?s)<source>:3:\d+: .*%absent"):
        farm.compile(function([], [type_], constant, f"%z = stablehlo.abs %absent : {type_}"))
    with pytest.raises(farm.UsageError, match="the constant at <source>:2 holds something other than hexadecimal"):
        farm.compile(function([], [type_], constant.replace(digits(2**20)[-8:], "no digit")))
