"""Recognizes attention among a block's plain ops, and lowers all of them to one kernel.

pattern     which ops make up an attention. Start here
tracing     how a tensor's dimensions are followed through those ops
lowering    the kernel, its loops and the layout of its result
splitting   how a GPU's blocks share the keys of a few rows
"""
