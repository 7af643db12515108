"""The lowering of each op that is not elementwise, into tensors that the specialize stage computes."""
