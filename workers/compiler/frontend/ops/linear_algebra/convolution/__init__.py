"""The lowering of convolutions.

description  the operands and the geometry, in one order of dimensions whatever layout the op names
lowering     chooses an algorithm, and has those that all targets share. Start here
alignment    stores the operands so that a GPU's matmul can copy them 16 bytes at a time
windows      the implicit matmul of a GPU, which reads the padding in place
phases       a GPU's transposed convolution, restated as an ordinary one
"""
