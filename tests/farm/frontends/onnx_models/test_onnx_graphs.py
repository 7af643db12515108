"""Graphs as exporters write them, with dynamic sizes, against ONNX Runtime."""

import re

import numpy as np
import pytest

import farm
from farm.frontends.source_files import load_bytes
from tests.support.onnx_models import assert_like_onnxruntime, model_of, normal

# This is one layer of the graph that PyTorch exports for BERT, in opset 11, with its layer norm as a function.
ENCODER = model_of(
    """
    encoder (int64[batch, length] ids, int64[batch, length] mask) => (float[batch, length, 8] hidden) {
        shape = Shape(ids)
        batch = Gather(shape, zero)
        length = Gather(shape, one)
        batches = Unsqueeze<axes = [0]>(batch)
        lengths = Unsqueeze<axes = [0]>(length)
        positions = Slice(position_ids, zeros, lengths, ones, ones)
        words = Gather(word_table, ids)
        places = Gather(position_table, positions)
        embedded = Add(words, places)
        x = own.Norm<epsilon = 1e-12>(embedded, gain)
        flags = Cast<to = 1>(mask)
        spread = Unsqueeze<axes = [1, 2]>(flags)
        hidden_keys = Sub(unit, spread)
        penalty = Mul(hidden_keys, lowest)
        head_shape = Concat<axis = 0>(batches, lengths, heads)
        projected = MatMul(x, projection)
        split = Reshape(projected, head_shape)
        q = Transpose<perm = [0, 2, 1, 3]>(split)
        k = Transpose<perm = [0, 2, 3, 1]>(split)
        scores = MatMul(q, k)
        masked = Add(scores, penalty)
        weights = Softmax<axis = 3>(masked)
        attended = MatMul(weights, q)
        moved = Transpose<perm = [0, 2, 1, 3]>(attended)
        flat_shape = Concat<axis = 0>(batches, lengths, rest)
        joined = Reshape(moved, flat_shape)
        curved = Erf(joined)
        summed = Add(curved, x)
        hidden = own.Norm<epsilon = 0.5>(summed, gain)
    }
    <domain: "own", opset_import: ["": 11]>
    Norm <epsilon> (x, gain) => (y) {
        mean = ReduceMean<axes = [-1]>(x)
        centered = Sub(x, mean)
        two = Constant<value = float {2}>()
        squares = Pow(centered, two)
        variance = ReduceMean<axes = [-1]>(squares)
        padded = LeakyRelu<alpha: float = @epsilon>(centered)
        deviation = Sqrt(variance)
        scaled = Div(padded, deviation)
        y = Mul(scaled, gain)
    }
    """,
    opset=11,
    zero=0,
    one=1,
    zeros=[0],
    ones=[1],
    heads=[2, -1],
    rest=[-1],
    unit=np.float32(1),
    lowest=np.float32(-1e9),
    position_ids=np.arange(200)[None],
    word_table=(50, 8),
    position_table=(200, 8),
    gain=(8,),
    projection=(8, 8),
)


def tokens(batch, length):
    random = np.random.default_rng(0)
    mask = np.arange(length) < random.integers(1, length + 1, (batch, 1))
    return {"ids": random.integers(0, 50, (batch, length)), "mask": mask.astype(np.int64)}


@pytest.mark.parametrize(("target", "options"), [("host", {}), ("sim", {}), ("gfx942", {"emulate": True})])
def test_an_encoder_takes_any_batch_and_length(target, options):
    program = assert_like_onnxruntime(ENCODER, [tokens(1, 1), tokens(3, 7)], target, **options)
    with pytest.raises(farm.ArgumentError, match="dimension 1 of the argument 'mask' is 4, and must equal"):
        program(tokens(2, 3)["ids"], tokens(2, 4)["mask"])
    if target == "host":
        with pytest.raises(farm.ArgumentError, match="the index 50 is out of range for an axis of size 50"):
            program(np.full((1, 2), 50), np.ones((1, 2), np.int64))


def test_arithmetic_on_shapes_leaves_no_ops_on_tensors_and_initializers_keep_their_names():
    source = load_bytes(ENCODER.SerializeToString(), "encoder")
    assert set(source.table) == {"word_table", "position_table", "position_ids", "gain", "projection"}
    assert source.code.count(b'stablehlo.gather"') == 2
    assert b"-> (tensor<?x?x2x4xf32>)" in source.code


def test_slices_ranges_pads_and_windows_of_dynamic_sizes():
    model = model_of(
        """
        g (float[n, 2, h, w] x, int64[1] k) => (float[] tail, float[] back, float[] cut, float[] ramp, float[] padded,
                float[] same, float[] ceiled, float[] mean, float[] up, float[] sized, float[] grown, int64[] found) {
            tail = Slice(x, minus_three, endless, three)
            back = Slice(x, minus_one, beginning, two, minus_two)
            cut = Slice(x, k, minus_one, three)
            shape = Shape(x)
            width = Gather(shape, last)
            half = Div(width, second)
            counted = Range(first, half, second)
            column = Cast<to = 1>(counted)
            wanted = Concat<axis = 0>(k, minus_one)
            sizes = Abs(wanted)
            ramp = Expand(column, sizes)
            padded = Pad<mode = "reflect">(x, pads)
            same = Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, filters)
            ceiled = MaxPool<kernel_shape = [2, 3], strides = [2, 2], pads = [1, 0, 1, 0], ceil_mode = 1>(x)
            mean = AveragePool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1>(x)
            up = Resize<mode = "nearest">(x, , scales)
            target = Mul(shape, factors)
            sized = Resize<mode = "linear">(ceiled, , , target)
            grown = ConvTranspose<strides = [2, 1], pads = [1, 0, 0, 1], output_padding = [1, 0]>(x, filters)
            positive = Relu(same)
            found = NonZero(positive)
        }
        """,
        minus_one=[-1],
        minus_two=[-2],
        minus_three=[-3],
        two=[2],
        three=[3],
        endless=[2**63 - 1],
        beginning=[-(2**63) + 1],
        first=0,
        second=2,
        last=-1,
        pads=[0, 0, 1, 2, 0, 0, 2, 0],
        scales=np.float32([1, 1, 2, 1.3]),
        factors=[1, 1, 1, 2],
        filters=(2, 2, 3, 3),
    )
    cases = [((1, 2, 5, 10), 1), ((2, 2, 4, 3), -2), ((1, 2, 7, 4), 9)]
    assert_like_onnxruntime(model, [{"x": normal(*shape), "k": np.int64([k])} for shape, k in cases])


def test_branches_loops_and_recurrent_layers():
    model = model_of(
        """
        g (float[t, b, 3] x, float limit)
                => (float[] chosen, float[] grown, float[] sums, float[] y, float[] h, float[] z) {
            total = ReduceSum<keepdims = 0>(x)
            is_over = Greater(total, limit)
            chosen = If(is_over) <then_branch = a () => (float[] o) { o = Concat<axis = 0>(x, x) },
                                  else_branch = b () => (float[] o) { o = Neg(x) }>
            grown, sums = Loop(many, yes, x) <body = l (int64 i, bool on, float[] old)
                    => (bool again, float[] new, float sum) {
                positive = Abs(old)
                new = Concat<axis = 1>(positive, x)
                sum = ReduceSum<keepdims = 0>(positive)
                again = Less(sum, limit)
            }>
            y, h = LSTM<hidden_size = 2, direction = "bidirectional">(x, w, r, bias)
            steps = Shape<end = 1>(x)
            is_single = Equal(steps, one)
            z = If(is_single) <then_branch = c () => (float[] o) { o = Squeeze(x, zero) },
                               else_branch = d () => (float[] o) { o = Identity(x) }>
        }
        """,
        many=6,
        yes=True,
        one=[1],
        zero=[0],
        w=(2, 8, 3),
        r=(2, 8, 2),
        bias=(2, 16),
    )
    feeds = [{"x": normal(*shape), "limit": np.array(limit, "f")} for shape, limit in [((2, 1, 3), 9), ((5, 2, 3), -9)]]
    program = assert_like_onnxruntime(model, feeds)
    with pytest.raises(farm.ArgumentError, match="would change a rank because t is 1"):
        program(normal(1, 1, 3), np.float32(0))


def test_quantized_forms():
    random = np.random.default_rng(0)
    model = model_of(
        """
        g (float[n, 32] x) => (int32[] whole, float[] fake, float[] dynamic, float[] packed) {
            q, scale, zero = DynamicQuantizeLinear(x)
            whole = MatMulInteger(q, w, zero, w_zero)
            rounded = QuantizeLinear(x, step, offset)
            restored = DequantizeLinear(rounded, step, offset)
            real = DequantizeLinear<axis = 1>(w, w_scales)
            fake = MatMul(restored, real)
            dynamic = com.microsoft.DynamicQuantizeMatMul(x, w, w_scales, , w_scales)
            packed = com.microsoft.MatMulNBits<K = 32, N = 4, bits = 4, block_size = 16>(x, nibbles, blocks, zeros)
        }
        """,
        w=random.integers(-60, 60, (32, 4), np.int8),
        w_zero=np.int8(3),
        w_scales=(4,),
        step=np.float32(0.01),
        offset=np.uint8(100),
        blocks=(8,),
        zeros=np.uint8([1, 99, 200, 31]),
        nibbles=random.integers(0, 256, (4, 2, 8), np.uint8),
    )
    assert_like_onnxruntime(model, [{"x": normal(3, 32)}, {"x": np.zeros((1, 32), np.float32)}])


def test_onnx_runtimes_fusions():
    model = model_of(
        """
        g (int32[b, s] ids, int32[b, s] mask, float[b, 1, p, 16] past, int32[b] lasts, int32 total)
                => (float[] fused, float[] heads, float[] turned, float[] grouped, float[] keys) {
            x, lengths = com.microsoft.EmbedLayerNormalization(ids, , words, places, , gain, bias, mask)
            attended = com.microsoft.Attention<num_heads = 2>(x, qkv, qkv_bias, lengths)
            normed = com.microsoft.SkipLayerNormalization<epsilon = 0.1>(attended, x, gain, bias, bias)
            curved = com.microsoft.BiasGelu(normed, bias)
            fast = com.microsoft.FastGelu(curved)
            fused = com.microsoft.FusedMatMul<transB = 1, alpha = 0.5>(fast, x)
            rms = com.microsoft.SkipSimplifiedLayerNormalization<epsilon = 0.1>(x, fast, gain)
            heads = com.microsoft.MultiHeadAttention<num_heads = 4, unidirectional = 1>(x, rms, fast, qkv_bias, mask)
            turned = com.microsoft.RotaryEmbedding<interleaved = 1>(x, start, cosines, sines)
            k, v = Split<axis = 2, num_outputs = 2>(rms)
            grouped, keys, values = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1, do_rotary = 1>(
                x, k, v, past, past, lasts, total, cosines, sines)
        }
        """,
        words=(9, 32),
        places=(9, 32),
        gain=(32,),
        bias=(32,),
        qkv=(32, 96),
        qkv_bias=(96,),
        start=[2],
        cosines=(9, 8),
        sines=(9, 8),
    )

    def feed(batch, length, past):
        ids, mask = (np.int32(each % 9) for each in tokens(batch, length).values())
        lengths = {"lasts": np.full(batch, past + length - 1, np.int32), "total": np.array(past + length, np.int32)}
        return {"ids": ids, "mask": mask, "past": normal(batch, 1, past, 16), **lengths}

    assert_like_onnxruntime(model, [feed(2, 5, 0), feed(2, 1, 3)], tolerance=1e-4)


def test_onnx_runtimes_quantized_and_fused_layers():
    def random_bytes(*shape):
        return np.random.default_rng(0).integers(0, 99, shape, np.uint8)

    model = model_of(
        """
        g (float[b, 4] x, float[b, 2, 3, 3] im, uint8[b, 4] q, uint8[b, 2, 3, 3] qi)
                => (float[] a, float[] c, float[] d, float[] e, float[] f, uint8[] g, uint8[] h, uint8[] i, uint8[] j,
                    uint8[] k, uint8[] l, uint8[] m, float[] n) {
            a = com.microsoft.QuickGelu<alpha=1.3>(x)
            c = com.microsoft.Gelu(x)
            d = com.microsoft.FusedGemm<activation="LeakyRelu", activation_alpha=0.2, transB=1>(x, w, bias)
            e = com.microsoft.FusedConv<activation="Clip", activation_params=[-0.5,0.5]>(im, filt, fb)
            f = com.microsoft.MatMulIntegerToFloat(q, qw, s, cs, z, cz, bias)
            g = com.microsoft.QLinearAdd(q, s, z, row, t, y, t, z)
            h = com.microsoft.QLinearMul(q, s, z, row, t, y, t, z)
            i = com.microsoft.QLinearSigmoid(q, s, z, small, y)
            j = com.microsoft.QLinearLeakyRelu<alpha=0.3>(q, s, z, t, y)
            k = com.microsoft.QLinearGlobalAveragePool<channels_last=0>(qi, s, z, t, y)
            l = com.microsoft.QLinearConcat<axis=1>(t, y, q, s, z, q, t, y)
            m = com.microsoft.QGemm<transB=1, alpha=0.5>(q, s, z, qw, cs, cz, ib, t, y)
            n = com.microsoft.QGemm(q, s, z, qw, t, y)
        }
        """,
        w=(4, 4),
        bias=(4,),
        filt=(2, 2, 3, 3),
        fb=(2,),
        qw=random_bytes(4, 4),
        s=np.float32(0.0213),
        t=np.float32(0.0371),
        small=np.float32(0.0051),
        z=np.uint8(50),
        y=np.uint8(60),
        cs=np.float32([0.011, 0.023, 0.031, 0.043]),
        cz=np.uint8([40, 50, 60, 70]),
        row=np.uint8([1, 70, 99, 200]),
        ib=np.int32([100, -300, 5, 900]),
    )
    feed = {"x": normal(3, 4), "im": normal(3, 2, 3, 3), "q": random_bytes(3, 4), "qi": random_bytes(3, 2, 3, 3)}
    assert_like_onnxruntime(model, [feed])


def test_narrow_operands_reach_the_matmuls_narrow():
    model = model_of(
        """
        products (float16[8, 8] x, float16[1, 2, 4, 4] image) => (float16[8, 8] y, float16[1, 1, 1, 1] z) {
            product = MatMul(x, x)
            affine = Gemm(product, x, x)
            y = Einsum<equation = "ij,kj->ik">(affine, x)
            z = Conv(image, image)
        }
        """
    )
    code = load_bytes(model.SerializeToString(), "model.onnx").code.decode()
    operands = re.findall(r"(?:dot_general|convolution).* : \(tensor<\S*x(\w+)>, tensor<\S*x(\w+)>\)", code)
    assert operands == [("f16", "f16")] * 4
