"""`farm.compile` under emulation, for a runner of test suites that takes the function to test by name."""

import functools

import farm

compile = functools.partial(farm.compile, emulate=True)
