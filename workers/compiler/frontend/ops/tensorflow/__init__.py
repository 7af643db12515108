"""Lowerings of TensorFlow's ops that are not elementwise.

Most translate their operands and attributes, and then call the code that lowers the matching StableHLO op.
"""
