"""Options, targets, the compiler and the pools that run it."""
