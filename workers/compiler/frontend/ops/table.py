"""The lowering of each op, by its name. To support another op that is not elementwise, add a line here."""

from workers.compiler.frontend.ops import elementwise, linalg_nest, primitives, random_bits
from workers.compiler.frontend.ops.factorizations import calls, lowerings
from workers.compiler.frontend.ops.fourier import fft
from workers.compiler.frontend.ops.host import assertions, control_flow, custom_call, shape_dialect, user_kernel
from workers.compiler.frontend.ops.linear_algebra import dot, ragged_dot
from workers.compiler.frontend.ops.linear_algebra.convolution.lowering import convolution
from workers.compiler.frontend.ops.movement import bitcast, concatenate, gather, scatter, slices, tensor_dialect
from workers.compiler.frontend.ops.op import Lowering
from workers.compiler.frontend.ops.reductions import batch_norm, chlo_scan, reduce, select_and_scatter, windows
from workers.compiler.frontend.ops.sorting import sort
from workers.compiler.frontend.ops.tensorflow import creation, indexing, matmuls, reductions, reshaping
from workers.compiler.frontend.ops.tensorflow.checks import checked

# These are registered for both StableHLO and MHLO.
_HLO: dict[str, Lowering] = {
    "batch_norm_grad": batch_norm.gradient,
    "batch_norm_inference": batch_norm.inference,
    "batch_norm_training": batch_norm.training,
    "bitcast_convert": bitcast.bitcast_convert,
    "case": control_flow.case,
    "cholesky": lowerings.cholesky,
    "concatenate": concatenate.concatenate,
    "convolution": convolution,
    "custom_call": custom_call.custom_call,
    "dot": dot.dot,
    "dot_general": dot.dot_general,
    "dynamic_conv": convolution,
    "dynamic_gather": gather.gather,
    "dynamic_pad": slices.pad,
    "dynamic_reduce_window": windows.reduce_window,
    "dynamic_rng_bit_generator": random_bits.rng_bit_generator,
    "dynamic_slice": slices.dynamic_slice,
    "dynamic_top_k": sort.top_k,
    "dynamic_update_slice": slices.dynamic_update_slice,
    "einsum": dot.einsum,
    "fft": fft.fft,
    "gather": gather.gather,
    "if": control_flow.case,
    "map": elementwise.hlo_map,
    "pad": slices.pad,
    "real_dynamic_slice": slices.slice_,
    "reduce": reduce.reduce_dimensions,
    "reduce_window": windows.reduce_window,
    "reverse": slices.reverse,
    "rng_bit_generator": random_bits.rng_bit_generator,
    "scatter": scatter.scatter,
    "select_and_scatter": select_and_scatter.select_and_scatter,
    "slice": slices.slice_,
    "sort": sort.sort,
    "top_k": sort.top_k,
    "topk": sort.top_k,
    "transpose": slices.transpose,
    "triangular_solve": lowerings.triangular_solve,
    "unary_einsum": dot.einsum,
    "while": control_flow.while_,
}

# No verifier knows TensorFlow's ops, so each comes with a signature. `checked` explains the notation.
_TENSORFLOW: dict[str, Lowering] = {
    "All": checked(reductions.reduce_axes, "TI:T", "b"),
    "Any": checked(reductions.reduce_axes, "TI:T", "b"),
    "BatchMatMulV2": checked(matmuls.matmul, "TT:T", "iufc"),
    "BroadcastTo": checked(reshaping.broadcast_to, "TI:T"),
    "ConcatV2": checked(reshaping.concat, "T*I:T"),
    "ExpandDims": checked(reshaping.expand_dims, "TI:T"),
    "Fill": checked(creation.fill, "IT:T"),
    "Gather": checked(indexing.gather, "TI:T"),
    "GatherNd": checked(indexing.gather_nd, "TI:T"),
    "GatherV2": checked(indexing.gather, "TII:T"),
    "LogSoftmax": checked(reductions.softmax, "T:T", "f"),
    "MatMul": checked(matmuls.matmul, "TT:T", "iufc"),
    "Max": checked(reductions.reduce_axes, "TI:T", "iuf"),
    "Mean": checked(reductions.reduce_axes, "TI:T", "iufc"),
    "Min": checked(reductions.reduce_axes, "TI:T", "iuf"),
    "OneHot": checked(creation.one_hot, "IITT:T"),
    "Pack": checked(reshaping.pack, "T*:T"),
    "Prod": checked(reductions.reduce_axes, "TI:T", "iufc"),
    "Range": checked(creation.range_, "TTT:T", "if"),
    "Reshape": checked(reshaping.reshape, "TI:T"),
    "ScatterNd": checked(indexing.scatter_nd, "ITI:T"),
    "Shape": checked(creation.shape, "T:I"),
    "Slice": checked(indexing.slice_, "TII:T"),
    "Softmax": checked(reductions.softmax, "T:T", "f"),
    "Squeeze": checked(reshaping.squeeze, "T:T"),
    "StridedSlice": checked(indexing.strided_slice, "TIII:T"),
    "Sum": checked(reductions.reduce_axes, "TI:T", "iufc"),
    "TensorScatterAdd": checked(indexing.tensor_scatter("add"), "TIT:T"),
    "TensorScatterMax": checked(indexing.tensor_scatter("maximum"), "TIT:T", "iuf"),
    "TensorScatterMin": checked(indexing.tensor_scatter("minimum"), "TIT:T", "iuf"),
    "TensorScatterSub": checked(indexing.tensor_scatter("subtract"), "TIT:T", "iufc"),
    "TensorScatterUpdate": checked(indexing.tensor_scatter(None), "TIT:T"),
    "Transpose": checked(reshaping.transpose, "TI:T"),
    "_FusedMatMul": checked(matmuls.fused_matmul, "TTT:T", "f"),
}

# The `legalize` stage gives these ops tensors in place of the `shape` dialect's own types.
SHAPE_DIALECT: dict[str, Lowering] = {
    "shape.broadcast": shape_dialect.broadcast,
    "shape.cstr_broadcastable": shape_dialect.cstr_broadcastable,
    "shape.cstr_eq": shape_dialect.cstr_eq,
    "shape.get_extent": shape_dialect.get_extent,
    "shape.is_broadcastable": shape_dialect.is_broadcastable,
    "shape.num_elements": shape_dialect.num_elements,
    "shape.rank": shape_dialect.rank,
    "shape.shape_eq": shape_dialect.shape_eq,
    "shape.shape_of": shape_dialect.shape_of,
    "shape.to_extent_tensor": shape_dialect.to_extent_tensor,
}

# The ops that `legalize` passes on with their attributes, by their names in the source.
LOWERINGS: dict[str, Lowering] = {
    **{f"{dialect}.{name}": lowering for name, lowering in _HLO.items() for dialect in ("stablehlo", "mhlo")},
    **{f"tf.{name}": lowering for name, lowering in _TENSORFLOW.items()},
    **SHAPE_DIALECT,
    "chlo.ragged_dot": ragged_dot.ragged_dot,
    "chlo.scan": chlo_scan.scan,
    "chlo.top_k": sort.top_k,
    "gpu.launch_func": user_kernel.launch_func,
    "linalg.assert": tensor_dialect.assert_all,
    "linalg.extract": tensor_dialect.extract,
    "linalg.nest": linalg_nest.nest,
    "mhlo.minimum_broadcast_shapes": shape_dialect.minimum_broadcast_shapes,
    "scf.if": control_flow.scf_if,
    "tensor.extract_slice": tensor_dialect.extract_slice,
    "tensor.insert_slice": tensor_dialect.insert_slice,
    calls.SOLVER_CALL: calls.solver_call,
    "tensor.reshape": shape_dialect.tensor_reshape,
}

# The ops that `legalize` itself makes out of all the others, by their names in its output.
PRIMITIVES: dict[str, Lowering] = {
    "arith.constant": primitives.constant,
    "farm.assert": assertions.assert_,
    "farm.broadcast": primitives.broadcast,
    "farm.cast": primitives.cast,
    "farm.cpu_assertion": assertions.cpu_assertion,
    "farm.data": primitives.data,
    "farm.iota": primitives.iota,
    "farm.map": elementwise.farm_map,
    "farm.pack": primitives.pack,
    "farm.pick": primitives.pick,
    "farm.reshape": primitives.reshape,
    "farm.size": primitives.size,
    "farm.splat": primitives.splat,
    "farm.weight": primitives.weight,
}
