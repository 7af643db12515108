"""The math library that constants are folded with, in place of the build machine's."""
