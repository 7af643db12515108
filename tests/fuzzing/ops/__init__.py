"""The ops that programs are made of. Each takes the builder and an operand, and appends statements that read it.

An op must have one right answer. So float arithmetic goes through `Builder.exact`, and nothing may depend on the sign
of a zero or the bits of a NaN, which XLA's simplifications do not preserve.
"""
